"""Selection of one candidate for each image so that a pooled metric is minimal."""

from collections.abc import Iterable

import numpy as np

from segguard.metrics.iou import compute_miou


def gather_selected(counts: np.ndarray, selection: np.ndarray) -> np.ndarray:
    """From image × candidate × ... `counts`, take each image's selected candidate."""
    return counts[np.arange(len(counts)), selection]


def minimize_class_iou(counts: np.ndarray) -> np.ndarray:
    """Minimize one class's pooled IoU exactly, over image × candidate × 2 `counts` (Dinkelbach's method)."""
    if not counts[..., 0].any():  # without true positives, any false positive makes the IoU 0
        return counts[..., 1].argmax(axis=1)
    # Python integers where the cross products could overflow 64 bits.
    exact_counts = counts if int(counts.max()) ** 2 * len(counts) ** 2 < 1 << 62 else counts.astype(object)
    selection = np.zeros(len(counts), int)
    while True:
        intersection, union = gather_selected(exact_counts, selection).sum(axis=0)
        residuals = exact_counts[..., 0] * union - exact_counts[..., 1] * intersection
        next_selection = residuals.argmin(axis=1)
        if gather_selected(residuals, next_selection).sum() >= 0:
            return selection
        selection = next_selection


def minimize_miou(
    counts: np.ndarray, initial_selections: Iterable[np.ndarray] = (), always_included: np.ndarray | bool = False
) -> np.ndarray:
    """Lower the mIoU of image × candidate × class × 2 `counts` by coordinate descent over the images.

    The descent starts from the best of `initial_selections` and of the selections that take one candidate for all
    images, so its mIoU never exceeds theirs.
    """

    def compute_selection_miou(selection: np.ndarray) -> float:
        return float(compute_miou(gather_selected(counts, selection).sum(axis=0), always_included))

    uniform_selections = (np.full(len(counts), candidate_index) for candidate_index in range(counts.shape[1]))
    selection = min([*initial_selections, *uniform_selections], key=compute_selection_miou).copy()
    total = gather_selected(counts, selection).sum(axis=0)
    has_improved = True
    while has_improved:
        has_improved = False
        for image_index, candidate_counts in enumerate(counts):
            totals = total - candidate_counts[selection[image_index]] + candidate_counts
            mious = compute_miou(totals, always_included)
            if mious.min() < mious[selection[image_index]]:
                selection[image_index], has_improved = mious.argmin(), True
                total = totals[selection[image_index]]
    return selection
