"""A model given as a Python function from an H×W×C array to H×W labels."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segguard.config.model import ClientSettings
from segguard.errors import InputError, RunError, SegguardError
from segguard.models.base import Model
from segguard.models.fingerprint import hash_source_files
from segguard.models.inference.runtime import seed_global_generators
from segguard.models.remote.retry import TransientError, call_all
from segguard.models.spec import ModelSpec
from segguard.utils.files import hash_values


@dataclass(kw_only=True)
class FunctionModel(Model):
    function: Callable[[np.ndarray], Any]
    retry_timeout: float

    def to(self, device: torch.device) -> None:
        """Do nothing: the function receives host arrays on every device."""

    def predict(self, image: Tensor) -> Tensor:
        return self.predict_all([image])[0]

    def predict_all(self, images: Sequence[Tensor]) -> list[Tensor]:
        return call_all(
            self._predict_labels,
            list(map(self.filter_image, images)),
            concurrency=self.concurrency,
            retry_timeout=self.retry_timeout,
            source=self.source,
        )

    def _call_function(self, image: Tensor) -> Any:
        is_sequential = self.concurrency == 1  # the random generators are global, so threads cannot seed them
        try:
            with seed_global_generators(image.device) if is_sequential else nullcontext():
                return self.function(image.cpu().numpy().astype(self.pixel_format.storage_dtype, order="C"))
        except Exception as error:
            if _is_transient(error):
                raise TransientError(f"{type(error).__name__}: {error}") from error
            raise

    def _predict_labels(self, image: Tensor) -> Tensor:
        labels = self._call_function(image)
        labels = labels if isinstance(labels, Tensor) else torch.from_numpy(np.array(labels, np.float64))
        if labels.shape != image.shape[:2]:
            raise InputError(
                f"The model function returned shape {list(labels.shape)} for an image of shape "
                f"{list(image.shape)}. It must return one label for each pixel."
            )
        if not ((labels >= 0) & (labels < len(self.classes)) & (labels == labels.long())).all():
            raise RunError(f"The model function returned values that are not classes 0 to {len(self.classes) - 1}.")
        return labels.to(image.device, torch.long, copy=True)  # the function may reuse its buffer


def load_function(function: Callable[[np.ndarray], Any], spec: ModelSpec) -> FunctionModel:
    if inspect.isclass(function) or (inspect.isfunction(function) and not inspect.signature(function).parameters):
        raise spec.create_error(
            "it is not a function of one image. If it builds a network, name it under model.factory and pass the "
            "weights as --model."
        )
    classes = spec.resolve_classes()
    client = spec.settings.client or ClientSettings()
    return FunctionModel(
        function=function,
        retry_timeout=client.patience,
        concurrency=client.concurrency or 1,  # a function is not assumed to be thread-safe
        channel_count=spec.resolve_channel_count(),
        classes=classes,
        source=spec.source,
        sha256="",
        config_sha256=hash_values(spec.source, classes, _compute_fingerprint(function)),
    )


def _is_transient(error: Exception) -> bool:
    """Return whether `error` comes from the network or a client library. Other built-in errors indicate bugs."""
    is_library_error = type(error).__module__ != "builtins" and not isinstance(error, SegguardError)
    return is_library_error or isinstance(error, ConnectionError | TimeoutError)


def _compute_fingerprint(function: Any) -> str:
    """Return a fingerprint of the function's code that is identical in every process of a launcher."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _compute_fingerprint(function.func)
    if inspect.ismethod(function):
        return _compute_fingerprint(function.__func__)
    definition = function if inspect.isfunction(function) else type(function)
    if definition.__module__ not in ("__main__", "__mp_main__"):
        return hash_source_files([definition])
    try:
        return inspect.getsource(definition)  # the rest of a script may change, for example to set `resume=True`
    except OSError, TypeError:
        return ""  # defined interactively
