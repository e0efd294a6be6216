"""Checks before any attack: the model runs, is deterministic, depends on its input, and has valid gradients."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from segguard.attacks.white_box.validation import select_backward_mode
from segguard.data.dataset import SampleInfo
from segguard.engine.datamodule import BackgroundPool, SampleReader
from segguard.errors import InputError, RunError, SegguardError
from segguard.metrics.agreement import count_changes, predictions_agree
from segguard.models.base import Model
from segguard.models.inference.gradients import BackwardMode
from segguard.models.inference.runtime import is_out_of_memory
from segguard.models.remote.cache_probe import reject_near_duplicate_cache

PROBED_IMAGE_COUNT = 2
REPEAT_COUNT = 2  # of each probed image's prediction
MAX_SCANNED_IMAGES = 8  # to find images whose prediction has at least two classes
MAX_NEGATIVE_AGREEMENT = 0.8  # the mIoU between the predictions of an image and of its rotated negative


def validate_predictions(model: Model, reader: SampleReader, device: torch.device) -> None:
    """Move the model to `device`. Reject it if it fails on the first image, is random, or ignores its input."""
    with _translate_out_of_memory(reader):
        model.to(device)
        agreements, samples = [], reader.dataset.samples[:MAX_SCANNED_IMAGES]
        groups = samples[:PROBED_IMAGE_COUNT], samples[PROBED_IMAGE_COUNT:]  # the second is rarely decoded
        images = chain.from_iterable(_decode_images(reader, group, device) for group in groups)
        for index, (info, image) in enumerate(zip(samples, images, strict=True)):
            prediction = model.predict(image) if index else _predict_first_image(model, image, info)
            for _ in range(REPEAT_COUNT if index < PROBED_IMAGE_COUNT else 0):
                require_repeatable(model, image, prediction, info.name)
            if prediction.min() < prediction.max():
                negative_prediction = model.predict((reader.dataset.pixel_format.max_value - image).flip(0, 1))
                agreements.append(_compute_agreement(prediction, negative_prediction, len(model.classes)))
            if len(agreements) == PROBED_IMAGE_COUNT:
                break
        if agreements and min(agreements) > MAX_NEGATIVE_AGREEMENT:
            raise InputError(
                f"{model.source}: the model ignores its input: its predictions for an image and for the image's "
                f"rotated negative have an mIoU of {min(agreements):.2f}, so no attack could change them. Check "
                "model.mean and model.std, and that the image reaches the network."
            )
        reject_near_duplicate_cache(model, image)


def validate_gradients(model: Model, reader: SampleReader, device: torch.device) -> BackwardMode:
    """Move the model to `device`. Select its backward mode on the first images and the largest, which it may tile."""
    samples = {info.key: info for info in (_find_largest_sample(reader), *reader.dataset.samples[:PROBED_IMAGE_COUNT])}
    with _translate_out_of_memory(reader):
        model.to(device)
        return select_backward_mode(model, list(_decode_images(reader, samples.values(), device)))


def require_repeatable(model: Model, image: Tensor, prediction: Tensor, image_name: str) -> None:
    repeated = model.predict(image)
    if not predictions_agree(prediction, repeated):
        raise RunError(
            f"{model.source}: the model's repeated outputs differ on {image_name} "
            f"({int((prediction != repeated).sum())} pixels), although the random state of torch, NumPy and Python "
            "is fixed. Randomness invalidates every attack's result. Disable it for the check, or seed the model's "
            "own generator on each call."
        )


def build_out_of_memory_error(samples: Sequence[SampleInfo], error: BaseException) -> RunError:
    """`samples` is one sample or a cohort: a batch that cannot be split."""
    first, cause = samples[0], str(error).strip().rpartition("\n")[2]
    subject = "The cohort" if len(samples) > 1 else f"{first.name} ({first.size[1]}×{first.size[0]}) alone"
    return RunError(
        f"{subject} does not fit in the device's memory. Tile the images, set a smaller model.size, or use a larger "
        f"device. {type(error).__name__}: {cause}"
    )


@contextmanager
def _translate_out_of_memory(reader: SampleReader) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise build_out_of_memory_error([_find_largest_sample(reader)], error) from error


def _find_largest_sample(reader: SampleReader) -> SampleInfo:
    return max(reader.dataset.samples, key=lambda info: math.prod(info.size))


def _decode_images(reader: SampleReader, samples: Iterable[SampleInfo], device: torch.device) -> Iterator[Tensor]:
    with BackgroundPool() as pool:
        images = [decoded.image for decoded in pool.map(reader.decode, samples)]
    yield from (image.to(device) for image in images)


def _predict_first_image(model: Model, image: Tensor, info: SampleInfo) -> Tensor:
    """A failure on the first image is a configuration error (exit 2); a later one is a crash (exit 3)."""
    try:
        return model.predict(image)
    except Exception as error:
        if isinstance(error, SegguardError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"{model.source}: the model failed on its first image, {info.name} ({info.size[1]}×{info.size[0]}). If "
            f"it takes one size only, set model.size and model.batch. {type(error).__name__}: {error}"
        ) from error


def _compute_agreement(first: Tensor, second: Tensor, num_classes: int) -> float:
    """Return the mIoU between two predictions."""
    lost, gained, area = count_changes(first, second, num_classes).cpu().numpy()
    is_present = area + gained > 0
    return float(((area - lost)[is_present] / (area + gained)[is_present]).mean())
