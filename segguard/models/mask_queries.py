"""Semantic scores from the output of a mask classifier, such as MaskFormer, Mask2Former or EoMT.

Such a network returns Q queries. Each has logits over the K classes and "no object", and the logits of a binary mask.
A class's score is the sum over queries of class probability times mask probability (Cheng, Schwing and Kirillov,
2021, arXiv 2107.06278).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.inference.pipeline import Size
from segguard.models.inference.upsampling import argmax_classes

_OUTPUT_NAMES = (
    ("class_queries_logits", "masks_queries_logits"),  # transformers
    ("pred_logits", "pred_masks"),  # the authors' repositories
    ("logits", "pred_masks"),  # transformers' DETR
)
# By the class of a transformers output: the size at which its post-processing applies the sigmoid to the masks.
# None is the masks' own size.
TRANSFORMERS_MASK_SIZES: dict[str, Size | None] = {
    "Mask2FormerForUniversalSegmentationOutput": (384, 384),
    "MaskFormerForInstanceSegmentationOutput": None,
    "OneFormerForUniversalSegmentationOutput": None,
    "DetrSegmentationOutput": None,
}
_MIN_SCORE = 1e-30
_MIN_MARGIN = 0.01  # of the predicted class, in logits
_CONFIDENT_MASK_SLOPE = 0.25  # where the log-sigmoid of a mask is flat


class MaskQueries(NamedTuple):
    class_logits: Tensor  # B×Q×(K+1), with "no object" last
    mask_logits: Tensor  # B×Q×h×w


def find_mask_queries(outputs: Mapping[Any, Any], num_classes: int) -> MaskQueries | None:
    """Return the queries among `outputs`: by their conventional names, or else as the only pair of fitting shapes."""
    for class_name, mask_name in _OUTPUT_NAMES:
        if _are_queries(outputs.get(class_name), outputs.get(mask_name)):
            return MaskQueries(outputs[class_name], outputs[mask_name])
    pairs = [
        MaskQueries(class_logits, mask_logits)
        for class_logits in outputs.values()
        for mask_logits in outputs.values()
        if _are_queries(class_logits, mask_logits) and class_logits.shape[2] == num_classes + 1
    ]
    return pairs[0] if len(pairs) == 1 else None


def compute_semantic_scores(queries: MaskQueries, size: Size | None) -> Tensor:
    """Return B×K×h×w scores, from masks resized to `size`. If they require grad, they are logits."""
    class_logits, mask_logits = queries.class_logits.float(), queries.mask_logits.float()
    if size and mask_logits.shape[2:] != size:
        mask_logits = F.interpolate(mask_logits, size, mode="bilinear")
    scores = torch.einsum("bqk,bqhw->bkhw", class_logits.softmax(2)[..., :-1], mask_logits.sigmoid())
    return _compute_logits(scores, class_logits, mask_logits) if scores.requires_grad else scores


def _compute_logits(scores: Tensor, class_logits: Tensor, mask_logits: Tensor) -> Tensor:
    """Return logits with the argmax of `scores` whose margins do not saturate.

    Under a confident mask, `scores` depend only on that query's class probabilities, so their logarithm says nothing
    about the distance to another mask. It is therefore averaged with the score of each class's best query.
    """
    log_scores = scores.clamp_min(_MIN_SCORE).log()
    log_confidences, query_classes = class_logits.log_softmax(2)[..., None].max(2, keepdim=True)
    query_scores = log_confidences + F.logsigmoid(mask_logits) + _CONFIDENT_MASK_SLOPE * mask_logits.clamp_min(0)
    with_no_object = F.pad(log_scores, (0, 0, 0, 0, 0, 1))  # a class without a query keeps its `log_scores`
    best_query_scores = with_no_object.scatter_reduce(
        1, query_classes.expand_as(query_scores), query_scores, "amax", include_self=False
    )
    logits = (log_scores + best_query_scores[:, :-1]) / 2
    predictions = argmax_classes(scores.detach())[:, None]
    deficits = logits.amax(1, keepdim=True) - logits.gather(1, predictions)
    return logits.scatter_add(1, predictions, deficits.detach() + _MIN_MARGIN)


def _are_queries(class_logits: Any, mask_logits: Any) -> bool:
    if not (isinstance(class_logits, Tensor) and isinstance(mask_logits, Tensor) and mask_logits.is_floating_point()):
        return False
    return (class_logits.dim(), mask_logits.dim()) == (3, 4) and class_logits.shape[:2] == mask_logits.shape[:2]
