"""A policy file or mapping, the files that it extends and any `--set` overrides, merged into a validated `Policy`."""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from segguard.config.base import to_list
from segguard.config.model import FILTER_NAME
from segguard.errors import InputError, format_suggestion
from segguard.policy.parsing import Location, YamlDocument
from segguard.policy.schema import Policy
from segguard.utils import limits

PolicySource = str | os.PathLike[str] | Mapping[str, Any] | Policy
EXTENDS_KEY = "extends"
MAX_LAYERS = 100
MAX_QUOTED_LENGTH = 80  # of an invalid value in an error message
_DATA_PATH_KEYS = ("images", "labels", "instances", "list", "annotation_file")  # under `data.root`
_FACTORY_KWARGS_LOCATION = ("model", "factory_kwargs")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the shipped policies inside the package, and a checkout beside it.
_WHEEL_POLICIES = _PACKAGE_DIRECTORY / "policies"
_SHIPPED_DIRECTORY = _WHEEL_POLICIES if _WHEEL_POLICIES.is_dir() else _PACKAGE_DIRECTORY.parent / "policies"


@dataclass(frozen=True)
class PolicyLayer:
    """The values that one file, mapping or override sets."""

    values: Mapping[str, Any]
    source: str  # names it in error messages
    directory: Path = Path()  # to which its relative paths refer
    lines: Mapping[Location, int] = field(default_factory=dict)

    def sets_value(self, location: Location) -> bool:
        """Return whether the layer has `location`, or replaces a list or scalar that would contain it."""
        value: Any = self.values
        for key in location:
            if not isinstance(value, Mapping):
                break
            if key not in value:
                return False
            value = value[key]
        return True

    def format_position(self, location: Location) -> str:
        """Return FILE:LINE of `location`, or of the nearest mapping around it."""
        while location and location not in self.lines:
            location = location[:-1]
        return f"{self.source}:{self.lines[location]}" if self.lines else self.source


def load_policy(
    source: PolicySource, data: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Policy:
    """Validate a policy and make its data root absolute. `overrides` are KEY=VALUE, and `data` replaces `data.root`."""
    layers = list(map(_inline_input_filter, [*_read_layers(source), *map(_parse_override, overrides)]))
    values = reduce(_merge_values, (layer.values for layer in layers))
    if isinstance(source, str | os.PathLike):
        values = {"name": find_policy(source).stem, **values}
    try:
        policy = Policy.model_validate(values)
    except ValidationError as error:
        raise InputError(_format_error(error.errors()[0], layers)) from None
    return policy.model_copy(update={"data": policy.data.model_copy(update=_resolve_paths(policy, layers, data))})


def dump_policy(policy: Policy) -> dict[str, Any]:
    """Return the plain values from which `load_policy` gives the same policy."""
    return policy.model_dump(mode="json", exclude_none=True, serialize_as_any=True)


def build_json_schema() -> dict[str, Any]:
    """Return the schema of a policy file. One with `extends` needs no other key."""
    schema = Policy.model_json_schema()
    schema["properties"][EXTENDS_KEY] = {
        "description": "The policies to start from: files, or the names of shipped policies.",
        "type": ["string", "array"],
        "items": {"type": "string"},
    }
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": [EXTENDS_KEY]}]
    return schema


def read_merged_values(source: PolicySource, overrides: Sequence[str] = ()) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the unvalidated values that `source` inherits, and those of the whole policy with its `overrides`."""
    *base_layers, top_layer = _read_layers(source)
    inherited: dict[str, Any] = reduce(_merge_values, (layer.values for layer in base_layers), {})
    layers = top_layer, *map(_parse_override, overrides)
    return inherited, reduce(_merge_values, (layer.values for layer in layers), inherited)


def list_shipped_policies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED_DIRECTORY.glob("*.yaml"))}


def get_shipped_policy(name: str) -> Path:
    shipped = list_shipped_policies()
    if name not in shipped:
        raise InputError(f"segguard ships no policy named '{name}'. {format_suggestion(name, shipped)}")
    return shipped[name]


def find_policy(name: str | os.PathLike[str], directory: Path = Path()) -> Path:
    """Return the user's file, else the shipped policy of exactly that name. A missing file is never replaced."""
    path, shipped = directory / name, list_shipped_policies()
    if os.fspath(name) in shipped and not path.is_file():
        return shipped[path.name]
    if os.path.lexists(path):
        return path
    if path.stem in shipped:
        hint = f"For the shipped one, say --policy {path.stem}; `segguard init --policy {path.stem}` copies it."
    else:
        hint = f"Give a policy's path, or the name of a shipped one: {', '.join(shipped)}."
    raise InputError(f"{path}: cannot read the policy: No such file. {hint}")


def _read_layers(source: PolicySource) -> list[PolicyLayer]:
    """Return the layers in the order of their merging, which ends with `source` itself."""
    if isinstance(source, Policy):
        source = dump_policy(source)
    top = PolicyLayer(source, "policy") if isinstance(source, Mapping) else _read_file(find_policy(source))
    layers = list(islice(_expand_extends(top, descendants=[]), MAX_LAYERS + 1))
    if len(layers) > MAX_LAYERS:
        raise InputError(f"{top.source}: a policy extends at most {MAX_LAYERS} files, directly or indirectly.")
    return layers


def _read_file(path: Path) -> PolicyLayer:
    try:
        with path.open("rb") as file:
            document = YamlDocument(file.read(limits.MAX_POLICY_BYTES + 1), str(path), _FACTORY_KWARGS_LOCATION)
    except OSError as error:
        raise InputError(f"{path}: cannot read the policy: {error.strerror}.") from None
    if not isinstance(document.values, dict):
        raise InputError(f"{path}: a policy is a YAML mapping. `segguard init` writes one.")
    return PolicyLayer(document.values, str(path), path.parent, document.lines)


def _expand_extends(layer: PolicyLayer, descendants: list[Path]) -> Iterator[PolicyLayer]:
    """Yield the layers that `layer` extends, then itself. `descendants` are the files that led to it."""
    chain = [*descendants, Path(layer.source).resolve()] if layer.lines else descendants
    for index, name in enumerate(to_list(layer.values.get(EXTENDS_KEY, []))):
        position = f"{layer.format_position((EXTENDS_KEY, index))}: {EXTENDS_KEY}"
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"{position}: give a policy's path or a shipped policy's name, or a list of them.")
        try:
            path = find_policy(_expand_variables(os.fspath(name)), layer.directory)
        except InputError as error:
            raise InputError(f"{position}: {error}") from None
        if path.resolve() in chain:
            cycle = " → ".join(file.name for file in (*chain[chain.index(path.resolve()) :], path))
            raise InputError(f"{position}: the files form a cycle: {cycle}.")
        if len(chain) >= MAX_LAYERS:
            raise InputError(f"{position}: a policy extends at most {MAX_LAYERS} files, directly or indirectly.")
        yield from _expand_extends(_read_file(path), chain)
    values = {key: value for key, value in layer.values.items() if key != EXTENDS_KEY}
    yield PolicyLayer(values, layer.source, layer.directory, layer.lines)


def _parse_override(override: str) -> PolicyLayer:
    """Parse `a.b=VALUE`. VALUE is YAML, and a key that contains a dot is written in double quotes."""
    source = f"--set {override}"
    dotted_keys, _, text = (part.strip() for part in override.partition("="))
    keys = next(csv.reader([" ".join(dotted_keys.splitlines())], delimiter="."))
    if not (keys and all(keys) and text) or len(keys) > limits.MAX_POLICY_DEPTH:
        raise InputError(f"{source}: write KEY=VALUE, such as scenarios.sparse.budget.queries=50.")
    is_on_kwargs_path = all(key == expected for key, expected in zip(keys, _FACTORY_KWARGS_LOCATION, strict=False))
    typed_location = _FACTORY_KWARGS_LOCATION[len(keys) :] if is_on_kwargs_path else None
    document = YamlDocument(os.fsencode(text), source, typed_location)
    if not document.lines:
        raise InputError(f"{source}: YAML reads the value as a comment. Put it in quotes.")
    values: Any = document.values
    for key in reversed(keys):
        values = {key: values}
    return PolicyLayer(values, source)


def _inline_input_filter(layer: PolicyLayer) -> PolicyLayer:
    """Replace the path in `model.input_filter` by the file's values, so that hashes and reports contain them."""
    model = layer.values.get("model")
    name = model.get("input_filter") if isinstance(model, Mapping) else None
    if not (isinstance(model, Mapping) and isinstance(name, str | os.PathLike)) or name == FILTER_NAME:
        return layer
    position = f"{layer.format_position(('model', 'input_filter'))}: model.input_filter"
    hint = f"Give {FILTER_NAME}, or a file that `segguard harden --input-filter` wrote."
    try:
        values = _read_file(layer.directory / _expand_variables(os.fspath(name))).values
    except InputError as error:
        raise InputError(f"{position}: {error} {hint}") from None
    if "threshold" not in values:
        raise InputError(f"{position}: {name} has no threshold. {hint}")
    return replace(layer, values={**layer.values, "model": {**model, "input_filter": values}})


def _merge_values(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Merge mappings, replace all else, and delete a key that `update` sets to null.

    A null with nothing to delete is left to validation, so that a misspelled key does not pass in silence.
    """
    merged = dict(base)
    for key, value in update.items():
        if value is None and key in merged:
            del merged[key]
        elif isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = _merge_values(merged[key], value)
        else:
            merged[key] = value
    return merged


def _find_layer(layers: Sequence[PolicyLayer], location: Location) -> PolicyLayer:
    """Return the last layer that sets `location`, or else the nearest mapping around it."""
    matches = [layer for layer in layers if layer.sets_value(location)]
    return matches[-1] if matches else _find_layer(layers, location[:-1])


def _format_location(layers: Sequence[PolicyLayer], location: Location) -> str:
    return f"{_find_layer(layers, location).format_position(location)}: {'.'.join(map(str, location))}"


def _format_error(error: ErrorDetails, layers: Sequence[PolicyLayer]) -> str:
    location, message = error["loc"], error["msg"].removeprefix("Value error, ")
    if error["type"] == "key":
        location = (*location, error["ctx"]["key"])
    elif error["type"] == "missing":
        message = "this key is required."
    elif error["type"] != "value_error":
        message = "should be a mapping of keys to values" if error["type"] == "model_type" else message
        actual = "nothing" if error["input"] is None else repr(error["input"])[:MAX_QUOTED_LENGTH]
        message = f"{message}; found {actual}."
    return f"{_format_location(layers, location)}: {message}"


def _resolve_paths(
    policy: Policy, layers: Sequence[PolicyLayer], root: str | os.PathLike[str] | None
) -> dict[str, str]:
    """Return the `data` section's paths with variables expanded. The root is relative to the file that sets it."""
    paths = {}
    for key in _DATA_PATH_KEYS if root is not None else (*_DATA_PATH_KEYS, "root"):
        if (path := getattr(policy.data, key)) is not None:
            try:
                paths[key] = _expand_variables(path)
            except InputError as error:
                raise InputError(f"{_format_location(layers, ('data', key))}: {error} Or pass --data.") from None
    if root is not None:
        paths["root"] = str(Path(root).expanduser().resolve())
    elif anchor_key := next((key for key in ("root", "images", "annotation_file") if key in paths), None):
        layer = _find_layer(layers, ("data", anchor_key))
        paths["root"] = str((layer.directory / paths.get("root", "")).resolve())
    return paths


def _expand_variables(path: str) -> str:
    for name in re.findall(r"\$\{?([A-Za-z_]\w*)", path):
        if not os.environ.get(name):
            raise InputError(f"'{path}' uses ${name}, which is not set. Set it.")
    return str(Path(os.path.expandvars(path)).expanduser())
