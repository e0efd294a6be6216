"""Writing trained weights as a new checkpoint, in the form of the one that they came from."""

import copy
import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor

from segguard.errors import InputError
from segguard.models.base import Model, NetworkModel
from segguard.models.checkpoint import align_weight_names, extract_weights, read_checkpoint
from segguard.models.formats.huggingface import PROCESSOR_FILES
from segguard.models.formats.mmseg.segmentor import SegmentorAdapter
from segguard.models.formats.smp import ALBUMENTATIONS_FILE_NAME
from segguard.models.spec import ModelSpec
from segguard.utils.files import move_to_new_path, require_new_path

SAFETENSORS_SUFFIX = ".safetensors"
_EXPORT_SUFFIXES = (".onnx", ".pt2")  # a file with such a suffix is not read as a checkpoint


class CheckpointWriter(ABC):
    """A checkpoint is created atomically, and never replaces an existing path."""

    def __init__(self, model: NetworkModel) -> None:
        self._model, self._network = model, _unwrap_network(model)

    def write_checkpoint(self, weights: dict[str, Tensor], path: Path) -> None:
        """Save `weights`, a state dict of `model.network`. The model keeps its own, since it is checked as "before"."""
        network = self._model.network
        original_weights = copy.deepcopy(network.state_dict())
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            try:
                network.load_state_dict(weights)
                self._save_checkpoint(temporary_path)
            finally:
                network.load_state_dict(original_weights)
            move_to_new_path(temporary_path, path)

    @abstractmethod
    def _save_checkpoint(self, path: Path) -> None: ...


def create_checkpoint_writer(model: Model, path: Path, spec: ModelSpec, output: Path) -> CheckpointWriter:
    """Reject, before the training, a model whose weights could not be written after it."""
    if not (isinstance(model, NetworkModel) and model.trainable):
        raise spec.create_error(
            "this kind of model cannot be trained. Harden the mmseg checkpoint, state dict or transformers directory "
            "that it was made from, and export that again."
        )
    return _FileWriter(model, output, path, spec) if path.is_file() else _DirectoryWriter(model)


def _unwrap_network(model: NetworkModel) -> Any:
    """Return the user's network, without segguard's wrappers."""
    network = getattr(model, "unmerged", model).network
    return network.segmentor if isinstance(network, SegmentorAdapter) else network.inner


class _FileWriter(CheckpointWriter):
    """Fills the original's own tensors, so that its keys, wrappers, types and metadata all stay."""

    def __init__(self, model: NetworkModel, output: Path, original: Path, spec: ModelSpec) -> None:
        super().__init__(model)
        self._is_safetensors = original.suffix.lower() == SAFETENSORS_SUFFIX
        if (
            self._is_safetensors != (output.suffix.lower() == SAFETENSORS_SUFFIX)
            or output.suffix.lower() in _EXPORT_SUFFIXES
        ):
            raise InputError(f"{output}: it will have the format of {original.name}. End it in '{original.suffix}'.")
        self._original = original
        self._content = cast(dict[str, Any], read_checkpoint(original, spec))  # a pickled module is not trainable
        expected = self._network.state_dict()
        self._tensors = align_weight_names(expected, extract_weights(self._content, spec))
        if renamed := self._tensors.keys() - expected.keys():
            raise spec.create_error(
                f"the network renames '{min(renamed)}' as it loads. Save its state dict, and harden that."
            )

    @torch.no_grad()
    def _save_checkpoint(self, path: Path) -> None:
        trained = self._network.state_dict()
        for name, tensor in self._tensors.items():
            tensor.copy_(trained[name])
        if self._is_safetensors:
            with safetensors.safe_open(self._original, "pt") as original:
                safetensors.torch.save_file(self._content, path, original.metadata())
        else:
            torch.save(self._content, path)


class _DirectoryWriter(CheckpointWriter):
    """A `transformers` or segmentation-models-pytorch model, with the original's preprocessing and code."""

    def _save_checkpoint(self, path: Path) -> None:
        original = Path(self._network.name_or_path)
        self._network.save_pretrained(path)
        for pattern in (*PROCESSOR_FILES, ALBUMENTATIONS_FILE_NAME, "*.py"):
            for file in original.glob(pattern):
                shutil.copyfile(file, path / file.name)


def require_new_output_file(output: Path) -> None:
    """Reject an unwritable `output` before the training."""
    require_new_path(output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}. Choose another --output.") from None
