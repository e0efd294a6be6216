"""YAML to plain values and their line numbers.

Scalars stay text until a field gives them a type, so a class named `no` is not False and `010` is ten.
"""

import re
from typing import Any

import yaml

from segguard.errors import InputError
from segguard.utils import limits

Location = tuple[str | int, ...]  # the keys and list indices that lead to a value
_SYNTAX_HINTS = {
    b"\t": "a tab. YAML is indented with spaces",
    b"\xc2\xa0": "a non-breaking space. Type an ordinary one",
    b"```": "a Markdown fence. Remove it",
}


class YamlDocument:
    """`values` is the parsed `content`, and `lines` has the line of each. Error messages start with `source`.

    No field gives a type to the scalars under `typed_location`, so their own syntax does.
    """

    def __init__(self, content: bytes, source: str, typed_location: Location | None = None) -> None:
        self._source = source
        self._typed_location = typed_location
        self._node_count = 0
        self.lines: dict[Location, int] = {}
        root = self._compose_nodes(content)
        self.values: Any = self._convert_node(root, (), 0) if root else None

    def _compose_nodes(self, content: bytes) -> yaml.Node | None:
        if len(content) > limits.MAX_POLICY_BYTES:
            raise InputError(f"{self._source}: a policy has at most {limits.MAX_POLICY_BYTES:,} bytes.")
        try:
            self._validate_size(content)
            return yaml.compose(content, yaml.CSafeLoader)
        except yaml.reader.ReaderError as error:
            raise InputError(f"{self._source}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
        except yaml.MarkedYAMLError as error:
            line_index = error.problem_mark.line if error.problem_mark else 0
            context = b"\n".join(content.splitlines()[max(line_index - 1, 0) : line_index + 1])
            cause = next((hint for marker, hint in _SYNTAX_HINTS.items() if marker in context), error.problem)
            raise InputError(f"{self._source}:{line_index + 1}: not valid YAML: {cause}.") from None

    def _validate_size(self, content: bytes) -> None:
        """Walk the events first: libyaml's composer recurses, and deep nesting would overflow its stack."""
        depth = 0
        for event in yaml.parse(content, yaml.CSafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            self._count_node(event, depth)
        self._node_count = 0

    def _count_node(self, node: yaml.Node | yaml.Event, depth: int) -> None:
        self._node_count += 1
        if self._node_count > limits.MAX_POLICY_VALUES or depth > limits.MAX_POLICY_DEPTH:
            raise self._create_error(
                node,
                f"a policy has at most {limits.MAX_POLICY_VALUES:,} values, {limits.MAX_POLICY_DEPTH} levels deep, "
                "with its aliases expanded",
            )

    def _create_error(self, node: yaml.Node | yaml.Event, message: str) -> InputError:
        return InputError(f"{self._source}:{node.start_mark.line + 1 if node.start_mark else 1}: {message}.")

    def _convert_node(self, node: yaml.Node, location: Location, depth: int) -> Any:
        self._count_node(node, depth)
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return None
            is_typed = (
                self._typed_location is not None and location[: len(self._typed_location)] == self._typed_location
            )
            return _parse_plain_scalar(node) if is_typed and not node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._convert_node(item, (*location, index), depth + 1) for index, item in enumerate(node.value)]
        return self._convert_mapping(node, location, depth)

    def _convert_mapping(self, node: yaml.Node, location: Location, depth: int) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}  # by YAML's `<<`
        key_lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._create_error(key, "a key must be plain text")
            if key.value in key_lines:
                raise self._create_error(key, f"'{key.value}' is already set on line {key_lines[key.value]}. Keep one")
            key_lines[key.value] = key.start_mark.line + 1
            if value.tag.endswith(":null") and not value.value:
                raise self._create_error(key, f"'{key.value}' has no value. Give it one or remove the line")
            if key.tag.endswith(":merge"):
                for mapping in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(mapping, yaml.MappingNode):
                        raise self._create_error(key, "'<<' takes a mapping")
                    merged = self._convert_node(mapping, location, depth + 1) | merged
                continue
            key_location = (*location, key.value)
            self.lines[key_location] = key_lines[key.value]
            explicit[key.value] = self._convert_node(value, key_location, depth + 1)
        return merged | explicit


def _parse_plain_scalar(node: yaml.ScalarNode) -> Any:
    """Parse a boolean, a decimal number or Python's `None`. Unlike in YAML 1.1, `1e-3` is a number and `010` is ten."""
    if node.tag.endswith(":bool"):
        return yaml.SafeLoader.bool_values[node.value.lower()]
    if re.fullmatch(r"[-+]?\d{1,100}", node.value):
        return int(node.value)
    if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", node.value):
        return float(node.value)
    return None if node.value == "None" else node.value
