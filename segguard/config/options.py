"""How a check is run, as opposed to what it checks.

Each option is declared once, here. The command line, `segguard.check` and the GitHub Action all read this list.
"""

# ruff: noqa: RUF009 (`_declare_option` returns a `field`)

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from segguard.errors import InputError, format_suggestion
from segguard.utils.logging import redact, redact_urls, register_credentials

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class OptionSpec:
    """A public option. Its default gives its type: a bool is a flag, and a tuple a repeatable option."""

    name: str
    default: Any
    description: str
    metavar: str | None = None
    number_type: type | None = None  # for an option that takes a positive number
    alias: str | None = None  # its name on the command line and in the Action, if that is not `name`
    affects_results: bool = True  # then it is part of the command in the report
    is_action_input: bool = True

    @property
    def flag_name(self) -> str:
        return self.alias or self.name.replace("_", "-")

    @property
    def is_flag(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.default, tuple)


def _declare_option(default: Any, description: str, metavar: str | None = None, **traits: Any) -> Any:
    return field(default=default, metadata={"description": description, "metavar": metavar, **traits})


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `segguard.check`, followed by the settings that only other commands change."""

    config: PathLike | None = _declare_option(None, "An mmseg config, for a checkpoint that lacks its own.", "FILE")
    data: PathLike | None = _declare_option(None, "The data directory. It replaces the policy's data.root.", "DIR")
    overrides: Sequence[str] = _declare_option(
        (), "Policy values to replace, such as scenarios.sparse.budget.queries=50.", "KEY=VALUE", alias="set"
    )
    output: PathLike = _declare_option(
        "reports", "The directory for the report and the perturbations.", "DIR", affects_results=False
    )
    device: str = _declare_option("auto", "auto, cpu, cuda or cuda:N. auto is the GPU if there is one.", "DEVICE")
    devices: int = _declare_option(1, "How many GPUs, or CPU processes, share the images.", "N", number_type=int)
    baseline: Any = _declare_option(
        None, "The model, output directory or MLflow run that regression rules compare with.", "MODEL|RUN"
    )
    first_baseline: bool = _declare_option(False, "Leave regression rules untested, to make the first baseline.")
    transfer_from: Sequence[PathLike] = _declare_option(
        (), "Output directories or MLflow runs whose perturbations are tried too.", "DIR|RUN"
    )
    fail_fast: bool = _declare_option(False, "Stop as soon as a breach is certain.")
    max_minutes: float | None = _declare_option(
        None,
        "The time limit. A run that reaches it without a result exits 3.",
        "N",
        number_type=float,
        affects_results=False,
    )
    resume: bool = _declare_option(
        False,
        "Reuse the results in the output directory that the model still reproduces.",
        affects_results=False,
        is_action_input=False,
    )
    deterministic: bool = _declare_option(
        False, "Give identical metrics for any number of workers. Slower.", is_action_input=False
    )
    exact: bool = _declare_option(False, "Search on the exact path too. Slower.", is_action_input=False)
    batch_size: int | None = _declare_option(
        None, "Images attacked together. Defaults to automatic.", "N", number_type=int, is_action_input=False
    )
    imports: Sequence[str] = _declare_option(
        (), "Modules that register custom mmseg components.", "MODULE", alias="import"
    )
    trust_code: bool = _declare_option(False, "Let the checkpoint and its config execute code.")
    mlflow: bool = _declare_option(True, "Log the run to MLflow.", affects_results=False, is_action_input=False)
    quiet: bool = _declare_option(False, "Show no progress or tables.", affects_results=False, is_action_input=False)

    prints_tables: bool = True  # false shows only the progress, for a command that prints a table of its own
    requires_verdict: bool = True  # false runs every attack even if the policy's rules can give no verdict
    standalone: bool = False  # run in this process alone, even under torchrun or SLURM
    is_preliminary: bool = False  # a second pass follows, so write only report.json and the results
    trusts_store: bool = False  # this process has just stored the results, so reuse them without verification
    start_time: float = field(default_factory=time.time, compare=False)  # from which `max_minutes` counts
    class_mean: Literal["clean", "present"] = "clean"  # the benchmark takes mIoU over the classes present, as papers do

    def __post_init__(self) -> None:
        for name in (spec.name for spec in OPTION_SPECS.values() if spec.is_repeatable):
            value = getattr(self, name) or ()  # a single value stands for a list of one
            object.__setattr__(self, name, (value,) if isinstance(value, str | os.PathLike) else tuple(value))
        if self.max_minutes is not None and not self.max_minutes > 0:
            raise InputError(f"max_minutes must be a positive number, not {self.max_minutes!r}.")
        register_credentials(self.config, self.data, self.output, self.baseline, *self.transfer_from)

    @property
    def remaining_seconds(self) -> float:
        """The time until `max_minutes` is reached, which is infinite without it."""
        return 60 * (self.max_minutes or math.inf) - (time.time() - self.start_time)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        """Build the options from a caller's keyword arguments, which may name only public ones."""
        for name in sorted(keywords.keys() - OPTION_SPECS.keys()):
            raise TypeError(f"Unexpected keyword argument '{name}'. {format_suggestion(name, OPTION_SPECS)}")
        return cls(**keywords)

    def to_values(self) -> dict[str, Any]:
        """Return the JSON values of the options that can change a result and differ from their defaults."""
        values = {}
        for spec in OPTION_SPECS.values():
            value = getattr(self, spec.name)
            if spec.affects_results and value != spec.default:
                values[spec.name] = list(map(_dump_value, value)) if spec.is_repeatable else _dump_value(value)
        return values

    def to_arguments(self) -> list[str]:
        """Return `to_values` as command-line arguments."""
        arguments = []
        for name, value in self.to_values().items():
            spec = OPTION_SPECS[name]
            for entry in value if spec.is_repeatable else [value]:
                arguments += [f"--{spec.flag_name}"] if spec.is_flag else [f"--{spec.flag_name}", str(entry)]
        return arguments


OPTION_SPECS = {
    option.name: OptionSpec(option.name, option.default, **option.metadata)
    for option in fields(Options)
    if option.metadata
}


def _dump_value(value: Any) -> Any:
    return value if isinstance(value, int | float) else redact_urls(describe_model(value))


def describe_model(model: Any) -> str:
    """Name a model in messages and reports: by its path or URI, or as <its class> when it is in memory."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return f"<{getattr(model, '__qualname__', type(model).__qualname__)}>"


def derive_short_names(models: Sequence[str]) -> list[str]:
    """Name models by their files' stems where those differ, else in full."""
    redacted_names = [redact(model) for model in models]  # they become directory names
    for names in ([Path(name).stem for name in redacted_names], redacted_names):
        if len({name.casefold() for name in names}) == len(models):
            return names
    raise InputError("A --model is given twice. Name each once.")
