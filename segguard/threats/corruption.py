"""The corruption threat: weather and sensor faults, stored as parameters instead of pixels."""

from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from segguard import corruptions
from segguard.config.base import one_or_more, to_list
from segguard.corruptions import SEVERITIES
from segguard.errors import InputError, format_suggestion
from segguard.threats.base import CleanSample, Perturbation, RenderParameters, Threat
from segguard.utils.pixel_format import PixelFormat

# What `all` stands for. It never grows, so that an upgrade changes neither a policy's verdict nor its baseline.
_ALL_NAMES = tuple(name for name in corruptions.NAMES if name not in corruptions.LENS_NAMES)


def _parse_corruption_name(name: Any) -> str:
    normalized = "_".join(str(name).lower().replace("-", " ").split())
    if normalized not in corruptions.NAMES:
        raise ValueError(f"unknown corruption '{name}'. {format_suggestion(normalized, corruptions.NAMES)}")
    return normalized


def _expand_corruption_names(names: Any) -> Any:
    return [name for entry in to_list(names) for name in (_ALL_NAMES if entry == "all" else [entry])]


CorruptionName = Annotated[str, BeforeValidator(_parse_corruption_name)]
CorruptionNames = Annotated[
    tuple[CorruptionName, ...],
    Field(min_length=1),
    BeforeValidator(_expand_corruption_names, json_schema_input_type=str | list[str]),
]
Severity = Annotated[int, Field(ge=SEVERITIES[0], le=SEVERITIES[-1])]
Severities = Annotated[
    tuple[Severity, ...],
    Field(min_length=1),
    one_or_more(Severity),
    AfterValidator(lambda severities: tuple(sorted(set(severities)))),
    PlainSerializer(lambda severities: severities if len(severities) > 1 else severities[0]),  # as format 1 stores it
]


class CorruptionThreat(Threat):
    kind = "corruption"
    suite = ("auto",)
    is_transferable = False
    is_thread_safe = True

    corruptions: CorruptionNames
    """The corruptions to apply to each image, one at a time, or `all`, which excludes those of the lens."""
    severity: Severities = (3,)
    """From 1, slight, to 5. Severity 3 corresponds to adverse conditions on a real road. A list gives a curve."""

    def describe(self) -> str:
        names = ", ".join(name.replace("_", " ") for name in self.corruptions)
        return f"{names} at severity {', '.join(map(str, self.severity))}"

    def ladder(self) -> list[Threat]:
        """A list of severities stays one, and is only shortened."""
        prefixes = [self.severity[: index + 1] for index in range(len(self.severity))]
        steps = prefixes if len(prefixes) > 1 else [(severity,) for severity in SEVERITIES]
        return [self.model_copy(update={"severity": severities}) for severities in steps]

    def expand_attack(self, attack: str) -> list[dict[str, Any]] | None:
        """There is no search, so `auto` expands to one attack for each corruption."""
        if attack != "auto":
            return None
        return [{"name": "corrupt", "corruption": name, "label": name} for name in dict.fromkeys(self.corruptions)]

    def render(self, parameters: RenderParameters, clean: np.ndarray, pixel_format: PixelFormat) -> np.ndarray:
        name, severity, seed = (parameters[key] for key in ("corruption", "severity", "seed"))
        return corruptions.corrupt(clean, name, severity, seed, pixel_format.bit_depth)

    def validate_pixel_format(self, pixel_format: PixelFormat) -> None:
        supported = corruptions.list_supported_names(pixel_format)
        if unsupported := [name for name in self.corruptions if name not in supported]:
            raise InputError(
                f"budget.corruptions has {', '.join(unsupported)}, which cannot be applied to {pixel_format} images. "
                f"Choose from {', '.join(supported)}."
            )

    def excess(self, perturbation: Perturbation, sample: CleanSample) -> str | None:
        parameters = perturbation.parameters
        if parameters is None:
            return "it changed pixels directly, not through a corruption" if perturbation.pixel_count else None
        if parameters["corruption"] not in self.corruptions or parameters["severity"] > max(self.severity):
            return f"{parameters['corruption']} at severity {parameters['severity']} is not in the budget"
        return None
