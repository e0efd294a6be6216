"""The types and errors that the readers of exported files share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from segguard.errors import InputError
from segguard.models.adapters import InputFormat
from segguard.models.spec import ModelSpec

NetworkLoader = Callable[[torch.device], Callable[[Tensor], Any]]


@dataclass(frozen=True)
class Graph:
    """An exported file whose network can be loaded for any device."""

    load: NetworkLoader
    input_format: InputFormat
    external_weights: Sequence[Path] = ()
    has_surrogate: bool = False  # gradients come from a surrogate, which has logits even if the graph returns labels


class PerDeviceNetwork(nn.Module):
    """Loads a graph for the device of its inputs, since `to` cannot move the constants inside one."""

    def __init__(self, load: NetworkLoader) -> None:
        super().__init__()
        self._load = load
        self._networks: dict[torch.device, Callable[[Tensor], Any]] = {}

    def forward(self, inputs: Tensor) -> Any:
        if inputs.device not in self._networks:
            self._networks = {inputs.device: self._load(inputs.device)}
        return self._networks[inputs.device](inputs)


def is_training_call(operator: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether a call to an ATen operator was recorded in training mode."""
    has_training_flag = any(arguments.get(flag) is True for flag in ("train", "training", "use_input_stats"))
    if "norm" in operator:  # without running statistics, it uses batch statistics in both modes
        return has_training_flag and arguments.get("running_mean") is not None
    return (has_training_flag and arguments.get("p") != 0) or "bernoulli" in operator


def build_training_mode_error(operator: str, spec: ModelSpec) -> InputError:
    return spec.create_error(
        f"the graph was exported in training mode ({operator}). Call model.eval() and export it again."
    )


def build_untrusted_code_error(location: str, spec: ModelSpec) -> InputError:
    return spec.create_error(
        f"loading the file could execute code ({location}). Export it with torch's own tensor operators only or, "
        "if you trust the file, pass --trust-code."
    )
