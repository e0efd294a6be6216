"""The base class of every policy section, and the field types that sections have in common."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from segguard.errors import InputError, format_suggestion
from segguard.utils import limits


class Section(BaseModel):
    """A frozen mapping in a policy that rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise create_key_error(key, f"unknown key '{key}'. {format_suggestion(str(key), cls.model_fields)}")
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_thousands_separators(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Pydantic would parse `1.000` as 1 in every integer field."""
        parsed = validate(value)
        if isinstance(parsed, int):
            parse_integer(value)
        return parsed


def create_key_error(key: str, message: str) -> PydanticCustomError:
    """Return a section's error that is reported at the line of one of its keys."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


def parse_fraction(value: Any) -> float:
    """Parse `0.05`, `5e-2` or `5%`."""
    text = str(value).strip()
    try:
        number = Decimal(text[:-1]) / 100 if text.endswith("%") else Decimal(text)
        is_in_range = 0 <= number <= 1
    except InvalidOperation:
        raise ValueError(f"'{text}' is not a number. Write a fraction as 0.05 or 5%.") from None
    if not is_in_range:
        hint = f" For {text} percent write {text}% or {number / 100}." if 1 < number <= 100 else ""
        raise ValueError(f"{text} is not a fraction between 0 and 1.{hint}")
    return float(number)


UnitFraction = Annotated[
    float,
    BeforeValidator(parse_fraction),
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "string", "pattern": "%$"}]}),
]
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Name = Annotated[str, Field(min_length=1, max_length=200)]


def parse_integer(value: Any) -> Any:
    """Parse `1e3` as 1000, and reject `1.000`, which is 1 or 1000 depending on the locale."""
    if isinstance(value, str) and re.fullmatch(r"\d+[.,]\d{3}", value):
        raise ValueError(f"'{value}' is ambiguous. Write an integer without a separator.")
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d{1,2}", value) else value


def to_list(value: Any) -> Any:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple) else [value]


def one_or_more(item: Any) -> BeforeValidator:
    """Return `to_list` as a validator whose JSON schema also accepts a single `item`."""
    return BeforeValidator(to_list, json_schema_input_type=item | list[item])


def normalize_name(name: str) -> str:
    """Remove differences of case, Unicode form and spacing. An underscore counts as a space."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def find_class_index(name: str, classes: Sequence[str]) -> int:
    """Find a class by name; case and spacing matter only where they tell two classes apart."""
    exact_matches = [index for index, candidate in enumerate(classes) if candidate == name]
    matches = exact_matches or [
        index for index, candidate in enumerate(classes) if normalize_name(candidate) == normalize_name(name)
    ]
    if not matches and all(candidate.isdecimal() for candidate in classes):
        raise InputError(f"The model has no class '{name}': its classes have no names. List them in model.classes.")
    if not matches:
        raise InputError(f"The model has no class '{name}'. {format_suggestion(name, classes)}")
    if len(matches) > 1:
        options = ", ".join(f"'{classes[index]}'" for index in matches)
        raise InputError(f"The class name '{name}' is ambiguous: it matches {options}. Spell it exactly.")
    return matches[0]


Queries = Annotated[int, Field(ge=1, le=limits.MAX_QUERIES), BeforeValidator(parse_integer)]
