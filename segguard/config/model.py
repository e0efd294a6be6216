"""The policy's `model` section."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from segguard.config.base import ANY_CASE, Name, Section, create_key_error, one_or_more, to_list
from segguard.utils import limits
from segguard.utils.pixel_format import MAX_LEVEL, RGB8

FILTER_NAME = "defective_pixel_correction"
DEFAULT_FILTER_THRESHOLD = 12.0


class ClientSettings(Section):
    """How a served model or a function is called. None of it changes a prediction."""

    concurrency: int | None = Field(default=None, ge=1, le=1024)
    """The maximum number of images in flight. Defaults to 32 for a server, and to 1 for a function."""
    max_batch: PositiveInt = 4
    """The maximum number of images in one request, unless the server's metadata fixes it."""
    timeout: PositiveFloat = 60
    """The seconds without a response after which a request fails."""
    patience: NonNegativeFloat = 30
    """The retry timeout: the seconds for which a failing call is retried."""


class InputFilterSettings(Section):
    """A filter that each image passes before the model's own preprocessing."""

    name: Literal["defective_pixel_correction"] = "defective_pixel_correction"
    threshold: float = Field(default=DEFAULT_FILTER_THRESHOLD, ge=0, lt=MAX_LEVEL)
    """A pixel that differs from its 3×3 median by more than this many 255ths of the range is replaced by it."""


def _expand_filter_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


InputFilter = Annotated[
    InputFilterSettings, BeforeValidator(_expand_filter_name, json_schema_input_type=InputFilterSettings | str)
]


def _create_broadcast_validator(length: int) -> BeforeValidator:
    def broadcast_value(value: Any) -> Any:
        values = to_list(value)
        if len(values) not in (1, length):
            raise ValueError(f"give one number or a list of {length}; found {value}.")
        return values * (length // len(values))

    return BeforeValidator(broadcast_value)


def _require_unit_scale(value: float) -> float:
    if value > 1:
        raise ValueError(f"{value} is not on the 0-1 scale. Divide it by 255: {value / 255:.4g}.")
    return value


def _expand_single_value(value: Any) -> list[Any]:
    """Represent one value for all channels as three equal ones, which is the form in stored reports and hashes."""
    values = to_list(value)
    return values * RGB8.channel_count if len(values) == 1 else values


Mean = Annotated[float, AfterValidator(_require_unit_scale)]


class ModelSettings(Section):
    """Settings that the model's file does not contain. `mean`, `std` and `channels` must agree with the file's."""

    factory: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")
    """`package.module:name`, which builds the network. It receives a Lightning checkpoint's hyperparameters."""
    factory_kwargs: dict[str, JsonValue] | None = None
    """Keyword arguments for `factory`. They take precedence over a checkpoint's hyperparameters."""
    prefix: str | None = None
    """Load only the weights whose keys start with this, such as `model.` or `model_ema`."""
    classes: Annotated[tuple[Name, ...], Field(min_length=2, max_length=limits.MAX_CLASSES)] | None = None
    """Class names, in the order of the model's outputs."""
    mean: Annotated[tuple[Mean, ...], Field(min_length=1), BeforeValidator(_expand_single_value)] | None = None
    """One value for each channel in the model's order, or one for all, as a fraction of the maximum pixel value."""
    std: Annotated[tuple[PositiveFloat, ...], Field(min_length=1), BeforeValidator(_expand_single_value)] | None = None
    """One value for each channel in the model's order, or one for all, as a fraction of the maximum pixel value."""
    channel_count: PositiveInt | None = None
    """The number of input channels, where neither the model nor `mean` determines it."""
    merge: dict[Name, Annotated[tuple[Name, ...], one_or_more(Name)]] | None = None
    """A class to those that count as it, in predictions and in masks, such as `person: [rider]`."""
    size: Annotated[tuple[PositiveInt, PositiveInt], _create_broadcast_validator(2)] | None = None
    """Height and width to which images are resized, bilinearly, for the model."""
    channels: Annotated[Literal["rgb", "bgr"] | None, ANY_CASE] = None
    """The channel order that the model takes. Defaults to the file's, else rgb."""
    batch: PositiveInt | None = None
    """The fixed batch size of a model whose file does not declare it."""
    use_output: NonNegativeInt | Name | None = None
    """The name or index of the deployed output, where several could be the prediction."""
    outputs: Literal["logits", "probabilities", "labels"] | None = None
    """What the output contains, if its shape, dtype and values are ambiguous."""
    output_layout: Literal["channels_first", "channels_last"] | None = None
    """The position of the output's class axis, if its shape is ambiguous."""
    output_extent: Literal["whole", "centre", "top_left"] | None = None
    """The part of the input that the output covers, if its size is not the input's divided by a stride."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The probability above which a single output channel means the second class. Defaults to 0.5."""
    input_filter: InputFilter | None = None
    """`defective_pixel_correction`, a file that `harden --input-filter` wrote, or a mapping with a `threshold`."""
    client: ClientSettings | None = None
    """How a served model or a function is called."""

    def get_channel_count(self) -> int | None:
        """Return the number of input channels, if this section determines it."""
        return next(iter(self._collect_channel_counts()), None)

    def _collect_channel_counts(self) -> set[int]:
        per_channel = [
            values for values in (self.mean, self.std) if values and values != values[:1] * RGB8.channel_count
        ]
        return {*map(len, per_channel), *filter(None, [self.channel_count])}

    @model_validator(mode="after")
    def _validate_preprocessing(self) -> ModelSettings:
        if (self.mean is None) != (self.std is None):
            raise create_key_error("mean" if self.mean else "std", "give mean and std together.")
        if self.mean and self.std and max(self.std) > 1 and not any(self.mean):
            raise create_key_error(
                "std", f"{max(self.std)} is not on the 0-1 scale. Divide it by 255: {max(self.std) / 255:.4g}."
            )
        if len(counts := self._collect_channel_counts()) > 1:
            raise create_key_error(
                "mean",
                f"mean, std and channel_count imply different channel counts, {sorted(counts)}. Give one value for "
                "each channel, or one for all.",
            )
        if self.factory_kwargs and not self.factory:
            raise create_key_error("factory_kwargs", "these are the arguments of model.factory, which is not set.")
        if self.size and self.size[0] * self.size[1] > limits.MAX_IMAGE_PIXELS:
            raise create_key_error("size", f"an image has at most {limits.MAX_IMAGE_PIXELS:,} pixels.")
        return self
