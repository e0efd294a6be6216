"""Changing the values of a policy file while keeping its comments and layout.

The parser's marks locate each changed value in the text, and nothing else is rewritten.
"""

import codecs
import copy
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from segguard.config.base import to_list
from segguard.policy.loading import EXTENDS_KEY, find_policy, read_merged_values
from segguard.policy.parsing import YamlDocument
from segguard.policy.schema import Policy

_MAX_WIDTH = 1 << 30  # a flow collection is never wrapped


class _Replacement(NamedTuple):
    start: int
    end: int
    text: str


class _TextDumper(yaml.SafeDumper):
    """Quotes no number or boolean, because `YamlDocument` reads every scalar but null as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first_character, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }

    def choose_scalar_style(self) -> str:
        """Double quotes keep a line break on one line."""
        assert isinstance(self.event, yaml.ScalarEvent)
        return '"' if self.analyze_scalar(self.event.value).multiline else super().choose_scalar_style()


class PolicyEditor:
    """Creates an edited copy of a policy file. Change `values`, which include the inherited ones, then render it."""

    def __init__(self, source: str, overrides: Sequence[str] = ()) -> None:
        self._path = find_policy(source)
        self._text = read_policy_text(self._path)
        self._inherited, values = read_merged_values(source, overrides)
        self.values = {"name": self._path.stem, **copy.deepcopy(values)}

    def render_text(self, policy: Policy, directory: Path, moves_data: bool) -> str:
        """Return the text of a file in `directory`. `policy` is the loaded source, which has the resolved paths."""
        file_values = parse_values(self._text)
        values = _subtract_inherited(_convert_scalars(self.values), self._inherited, file_values)
        is_moved = directory.resolve() != self._path.parent.resolve()
        has_variable = "$" in self.values.get("data", {}).get("root", "")
        if policy.data.root and (moves_data or (is_moved and not has_variable)):
            values.setdefault("data", {})["root"] = os.path.relpath(policy.data.root, directory.resolve())
        if is_moved and isinstance(filter_name := values.get("model", {}).get("input_filter"), str):
            values["model"]["input_filter"] = self._relocate_path(filter_name, directory)
        if EXTENDS_KEY in file_values:
            names = file_values[EXTENDS_KEY]
            values[EXTENDS_KEY] = (
                [self._relocate_path(name, directory) for name in to_list(names)] if is_moved else names
            )
        return update_policy_text(self._text, values)

    def _relocate_path(self, name: str, directory: Path) -> str:
        """A shipped policy's name, an absolute path and one that starts with a variable are valid anywhere."""
        path = self._path.parent / name
        return (
            os.path.relpath(path.resolve(), directory.resolve())
            if path.is_file() and not Path(name).is_absolute()
            else name
        )


def read_policy_text(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", content.decode("utf-16" if is_utf16 else "utf-8-sig"))


def parse_values(text: str) -> dict[str, Any]:
    values: dict[str, Any] = YamlDocument(text.encode(), "policy").values
    return values


def update_policy_text(text: str, values: Mapping[str, Any]) -> str:
    """Return `text`, edited so that it parses to `values`. Aliases are expanded, since they would share an edit."""
    text = _expand_aliases(text.removesuffix("\n") + "\n")
    root = _compose_root(text)
    return _apply_replacements(text, _update_node(text, root, parse_values(text), _convert_scalars(values)))


def _subtract_inherited(values: dict[str, Any], inherited: Mapping[str, Any], file_values: Any) -> dict[str, Any]:
    """Return what a file must set so that it merges with `inherited` to `values`. The keys that it has stay."""
    file_values = file_values if isinstance(file_values, dict) else {}
    difference = {}
    for key, value in values.items():
        if key in file_values or key not in inherited or value != inherited[key]:
            merges = isinstance(value, dict) and isinstance(inherited.get(key), dict)
            difference[key] = _subtract_inherited(value, inherited[key], file_values.get(key)) if merges else value
    return difference | dict.fromkeys(key for key in inherited if key not in values)


def _update_node(text: str, node: yaml.Node, old: Any, new: Any) -> Iterator[_Replacement]:
    """Yield the replacements that change `node` from the value `old` to `new`, in the order of the text."""
    if old == new:
        return
    if _is_editable_mapping(node) and isinstance(new, dict) and new:
        yield from _update_mapping(text, node, old, new)
        return
    start, end = node.start_mark.index, _find_end(text, node)
    is_block_list = isinstance(node, yaml.SequenceNode) and not node.flow_style  # it may have its key's indentation
    yield _Replacement(start, end, (" " if is_block_list else "") + _dump_flow(new))
    line_end, indent = text.index("\n", end) + 1, " " * node.start_mark.column
    yield _Replacement(line_end, line_end, _format_comments(text, start, end, indent))


def _update_mapping(text: str, node: yaml.Node, old: dict[str, Any], new: dict[str, Any]) -> Iterator[_Replacement]:
    indent = " " * node.value[0][0].start_mark.column
    for key, value in node.value:
        line_end = text.index("\n", _find_end(text, value)) + 1
        if key.value in new:
            yield from _update_node(text, value, old[key.value], new[key.value])
        else:
            line_start = key.start_mark.index - len(indent)
            yield _Replacement(line_start, line_end, _format_comments(text, line_start, line_end, indent))
    for name in (name for name in new if name not in old):
        yield _Replacement(line_end, line_end, textwrap.indent(_dump_block(name, new[name]), indent))


def _is_editable_mapping(node: yaml.Node) -> bool:
    """Return whether `node` has one key on each line, and no `<<` key."""
    is_block_mapping = isinstance(node, yaml.MappingNode) and not node.flow_style
    return is_block_mapping and not any(key.tag.endswith(":merge") for key, _ in node.value)


def _find_end(text: str, node: yaml.Node) -> int:
    """Return the index after the node's last character. A block's own end mark lies after the following comments."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return len(text[: node.end_mark.index].rstrip())


def _format_comments(text: str, start: int, end: int, indent: str) -> str:
    """Return a span's comments as whole lines. They lie between tokens, so a `#` in a string is not one."""
    gaps = (
        text[max(previous.end_mark.index, start) : min(token.start_mark.index, end)]
        for previous, token in pairwise(_scan_tokens(text))
    )
    return "".join(f"{indent}{comment}\n" for gap in gaps for comment in re.findall("#.*", gap))


def _compose_root(text: str) -> Any:
    return yaml.compose(text, yaml.CSafeLoader)


def _scan_tokens(text: str) -> list[Any]:
    return list(yaml.scan(text, yaml.CSafeLoader))


def _expand_aliases(text: str) -> str:
    nodes_by_index: dict[int, yaml.Node] = {}

    def convert_node(node: yaml.Node) -> Any:
        nodes_by_index.setdefault(node.start_mark.index, node)
        if isinstance(node, yaml.MappingNode):
            return {key.value: convert_node(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    convert_node(_compose_root(text))
    anchor_indices, replacements = {}, []
    for token in _scan_tokens(text):
        start, end = token.start_mark.index, token.end_mark.index
        if isinstance(token, yaml.AnchorToken):
            anchor_indices[token.value] = start
        elif isinstance(token, yaml.AliasToken):
            value = convert_node(nodes_by_index[anchor_indices[token.value]])
            replacements.append(_Replacement(start, end, _dump_flow(value)))
    return _apply_replacements(text, replacements)


def _apply_replacements(text: str, replacements: Iterable[_Replacement]) -> str:
    parts, position = [], 0
    for replacement in replacements:
        parts += [text[position : replacement.start], replacement.text]
        position = replacement.end
    return "".join(parts) + text[position:]


def _convert_scalars(value: Any) -> Any:
    """Convert `value` to the form that `YamlDocument` gives, in which scalars are text."""
    if isinstance(value, Mapping):
        return {key: _convert_scalars(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_scalars(entry) for entry in value]
    if isinstance(value, bool):
        return str(value).lower()
    return f"{Decimal(str(value)):f}" if isinstance(value, int | float) else value


def _dump_flow(value: Any) -> str:
    text = yaml.dump(
        [value], Dumper=_TextDumper, default_flow_style=True, allow_unicode=True, sort_keys=False, width=_MAX_WIDTH
    )
    return text.strip()[1:-1]


def _dump_block(key: str, value: Any) -> str:
    """Nested mappings get one key on each line, except for the innermost."""
    if isinstance(value, dict) and any(isinstance(entry, dict) for entry in value.values()):
        entries = "".join(_dump_block(*entry) for entry in value.items())
        return f"{_dump_flow(key)}:\n{textwrap.indent(entries, '  ')}"
    return f"{_dump_flow(key)}: {_dump_flow(value)}\n"
