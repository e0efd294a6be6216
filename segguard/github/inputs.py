"""The Action's inputs, which `action.yml` passes in SEGGUARD_* variables so that no shell interprets them."""

import os

from segguard.config.options import OPTION_SPECS
from segguard.errors import InputError


def get_value(name: str) -> str:
    return os.environ.get("SEGGUARD_" + name.upper().replace("-", "_"), "").strip()


def get_flag(name: str) -> bool:
    text = get_value(name).lower()
    if text not in ("true", "false", ""):
        raise InputError(f"The input {name} is '{get_value(name)}'. Write true or false.")
    return text == "true"


def build_check_arguments() -> list[str]:
    """Return the `segguard` arguments that correspond to the inputs. A repeatable option has one value per line."""
    arguments = ["check", "--resume"]
    arguments += [f"--{name}={get_value(name)}" for name in ("model", "policy") if get_value(name)]
    for spec in OPTION_SPECS.values():
        name = spec.flag_name
        if not spec.is_action_input:
            continue
        if spec.is_flag:
            arguments += [f"--{name}"] if get_flag(name) else []
        else:
            values = get_value(name).splitlines() if spec.is_repeatable else [get_value(name)]
            arguments += [f"--{name}={value.strip()}" for value in values if value.strip()]
    return arguments
