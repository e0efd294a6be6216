"""Selecting the fastest inference mode whose predictions are consistent with the exact path's."""

import logging
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.sample import Sample
from segguard.config.options import Options
from segguard.engine.sanity_checks import require_repeatable
from segguard.errors import RunError, SegguardError
from segguard.metrics.agreement import count_changes, find_inconsistent_class
from segguard.models.base import Model
from segguard.models.inference.fast_path import EXACT_MODE, FastPath, InferenceMode, list_inference_modes
from segguard.models.inference.runtime import is_out_of_memory
from segguard.utils.overrides import temporary_attribute

MIN_CLEAN_AGREEMENT = 0.97  # the fraction of a clean image's labels that must equal the exact path's
ATTACKED_REPEATS = 4  # repeated predictions for each batch that is searched on the exact path
log = logging.getLogger(__name__)


class InconsistentModeError(RunError):
    """An error that a more precise inference mode may not have."""


class InferenceModeSelector:
    """Tracks which inference modes have been validated and which rejected."""

    def __init__(self, model: Model, device: torch.device, options: Options) -> None:
        self._model, self._device = model, device
        self._deterministic = options.deterministic
        self._modes = [EXACT_MODE] if options.exact else list_inference_modes(model, device, not options.deterministic)
        self._rejected_modes: set[InferenceMode] = set()
        self._validated_paths: dict[InferenceMode, FastPath] = {}

    def iterate_paths(self, planned: PlannedAttack, samples: Sequence[Sample]) -> Iterator[FastPath]:
        """Yield the paths that are consistent on clean images, from the fastest to the exact one."""
        if self._deterministic:  # one image's result must not affect how another is searched
            self._rejected_modes.clear()
        for mode in self._modes:
            if mode in self._rejected_modes or not _supports_attack(mode, planned):
                continue
            if mode.dtype == torch.bfloat16 and not self._model.supports_bfloat16(samples[0].size, self._device):
                continue
            path = self._validated_paths.get(mode)
            try:
                if path is None or self._deterministic:
                    path = path or FastPath(self._model, mode, samples[0].image)
                    self._require_clean_agreement(path, samples)
                    self._validated_paths[mode] = path
            except Exception as error:
                self._reject_mode(mode, error)
                continue
            yield path

    def reject_path(self, path: FastPath, error: Exception) -> None:
        """Reject the mode of a failed search, or raise `error` if the mode cannot be its cause."""
        if not isinstance(error, InconsistentModeError) and not path.mode.graphed:
            raise error
        self._reject_mode(path.mode, error)

    def _require_clean_agreement(self, path: FastPath, samples: Sequence[Sample]) -> None:
        if path.mode.exact:
            return
        # Two images of one size, to detect a model that does not accept a batch.
        same_size = [sample for sample in samples if sample.size == samples[0].size]
        pair = same_size[0], same_size[-1]
        with temporary_attribute(torch.backends.cudnn, "benchmark", False):  # no search has this batch size
            labels = path.predict_labels(torch.stack([sample.image for sample in pair]))
        require_finite(self._model, path)
        equal_count = sum(
            int((label_map.to(sample.prediction.dtype) == sample.prediction).count_nonzero())
            for label_map, sample in zip(labels, pair, strict=True)
        )
        if equal_count < MIN_CLEAN_AGREEMENT * labels.numel():
            raise InconsistentModeError(f"only {equal_count / labels.numel():.1%} of its labels equal the exact path's")

    def _reject_mode(self, mode: InferenceMode, error: Exception) -> None:
        if mode.exact or (isinstance(error, SegguardError) and not isinstance(error, InconsistentModeError)):
            raise error
        if is_out_of_memory(error) and not mode.optimized:
            raise error
        log.info("Not searching in %s: %s", mode.name, error)
        self._rejected_modes.add(mode)
        self._validated_paths.pop(mode, None)


class AttackedSample(NamedTuple):
    sample: Sample
    image: Tensor
    labels: Tensor  # on the exact path


class ConsistencyChecker:
    """Checks one batch's search against the exact path, by the predictions that the attack changed in each class."""

    def __init__(self, model: Model, path: FastPath) -> None:
        self._model, self._path = model, path
        self._clean_labels: dict[str, Tensor] = {}  # on the fast path, by image name

    def require_agreement(self, batch: Sequence[AttackedSample]) -> None:
        if self._path.mode.exact:  # then only a nondeterministic model can disagree
            self._require_repeatable(batch)
            return
        sizes = dict.fromkeys(attacked.sample.size for attacked in batch)  # batched by size, as in the search
        counts = [
            self._count_changes([attacked for attacked in batch if attacked.sample.size == size]) for size in sizes
        ]
        exact, fast, between = torch.stack(counts).sum(0).cpu().numpy()
        require_finite(self._model, self._path)
        if (index := find_inconsistent_class(exact, fast, between, len(batch))) is not None:
            name, actual, expected = self._model.classes[index], fast[:2, index].tolist(), exact[:2, index].tolist()
            raise InconsistentModeError(f"class '{name}' loses and gains {actual} output pixels, not {expected}")

    def _count_changes(self, batch: Sequence[AttackedSample]) -> Tensor:
        """Count the attack's changes on the exact and on the fast path, and those between their clean labels."""
        samples, images, labels = zip(*batch, strict=True)
        view = self._model.get_view(samples[0].size, samples[0].image.device)
        exact_clean = torch.stack([view.sample_on_grid(sample.prediction) for sample in samples])
        exact_attacked = torch.stack([view.sample_on_grid(label_map) for label_map in labels])
        fast_attacked, fast_clean = self._predict_on_grid(images), self._get_clean_labels(samples)
        pairs = (exact_clean, exact_attacked), (fast_clean, fast_attacked), (exact_clean, fast_clean)
        return torch.stack([count_changes(*pair, len(self._model.classes)) for pair in pairs])

    def _require_repeatable(self, batch: Sequence[AttackedSample]) -> None:
        """A defense may become random only under attack. One repetition would often agree by chance."""
        for sample, image, labels in islice(cycle(batch), ATTACKED_REPEATS):
            require_repeatable(self._model, image.clone(), labels, sample.name)

    def _get_clean_labels(self, samples: Sequence[Sample]) -> Tensor:
        names = [sample.name for sample in samples]
        if any(name not in self._clean_labels for name in names):
            labels = self._predict_on_grid([sample.image for sample in samples])
            self._clean_labels.update(zip(names, labels, strict=True))
        return torch.stack([self._clean_labels[name] for name in names])

    def _predict_on_grid(self, images: Sequence[Tensor]) -> Tensor:
        view = self._model.get_view((images[0].shape[0], images[0].shape[1]), images[0].device)
        return self._path.predict_grid_labels(torch.stack([view.resize_image(image) for image in images]), view)


def require_finite(model: Model, path: FastPath) -> None:
    if not path.pop_finite_flag():
        # A valid model may overflow in half precision; in fp32 the error is the model's.
        error_class = RunError if path.mode.dtype == torch.float32 else InconsistentModeError
        raise error_class(f"{model.source}: the model returned non-finite outputs (NaN or infinity).")


def _supports_attack(mode: InferenceMode, planned: PlannedAttack) -> bool:
    if not planned.attack.is_search:
        return mode.exact  # too few queries to amortize an optimized model
    if planned.budget.requires_full_precision:
        return mode.dtype == torch.float32
    return planned.attack.access == "labels" or mode.dtype != torch.float16  # fp16 gradients underflow
