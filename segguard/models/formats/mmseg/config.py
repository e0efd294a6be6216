"""Reading an mmseg config, from a checkpoint's text or a file and its `_base_` files, without executing it.

Both of mmengine's styles are supported: `_base_ = [...]`, and the pure-Python `with read_base(): from ... import *`.
"""

import ast
import copy
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from segguard.config.base import to_list
from segguard.errors import InputError
from segguard.models.formats.mmseg.compatibility import find_package_directory, replace_pkg_resources
from segguard.utils import limits

MAX_VALUES = 2_000_000
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (dict, list, tuple, range, int, float, len, min, max)},
    "enumerate": lambda items: list(enumerate(items)),
    "round": lambda number: round(number),
    "sum": lambda numbers: sum(numbers),
}


Config = dict[str, Any]
_MAX_FILES = 200
_MAX_DEPTH = 50  # levels of lists and dicts
_INVALID_CONFIG_ERRORS = (
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
    MemoryError,
)


def _is_lazy_import(module: str) -> bool:
    """mmengine really imports the standard library, for the config to call; other imports only name classes."""
    return module.partition(".")[0] not in sys.stdlib_module_names


class UnsupportedSyntaxError(Exception):
    """The text needs more than literals, names, arithmetic and `dict(...)`."""

    def __init__(self, node: ast.AST) -> None:
        super().__init__(f"line {getattr(node, 'lineno', 1)}, `{ast.unparse(node)[:60]}`")


class ConfigInterpreter:
    """Interprets the data-only subset of Python into `names`. `MAX_VALUES` bounds its time and memory."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        self.imports: dict[str, str] = {}  # nothing is imported: such a name stands for its dotted path
        self._value_count = 0

    def execute_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self._assign_target(target, result)
            case ast.Expr(ast.Call(ast.Attribute(owner, "update" | "merge" as method), arguments, keywords)):
                getattr(self.evaluate(owner), method)(self.evaluate(ast.Call(ast.Name("dict"), arguments, keywords)))
            case ast.ImportFrom(str(module), aliases, 0) if _is_lazy_import(module):
                self.imports |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in aliases}
            case ast.Import(aliases) if all(_is_lazy_import(alias.name) for alias in aliases):
                for alias in aliases:
                    package = alias.name.partition(".")[0]
                    self.imports[alias.asname or package] = alias.name if alias.asname else package
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case _:
                raise UnsupportedSyntaxError(statement)

    def import_from_base(self, statement: Any, base: ConfigInterpreter) -> None:
        """Run a `from base import ...` statement."""
        for alias in statement.names:
            if alias.name == "*":
                self.names.update(base.names)
                self.imports.update(base.imports)
            elif alias.name in base.imports:
                self.imports[alias.asname or alias.name] = base.imports[alias.name]
            else:
                self.names[alias.asname or alias.name] = base.names[alias.name]

    def _assign_target(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
            case ast.Subscript(owner, key):
                self.evaluate(owner)[self.evaluate(key)] = copy.deepcopy(value)
            case ast.Attribute(owner, name):
                self.evaluate(owner)[name] = copy.deepcopy(value)
            case ast.Tuple(targets):
                for inner, item in zip(targets, value, strict=True):
                    self._assign_target(inner, item)
            case _:
                raise UnsupportedSyntaxError(target)

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if not isinstance(value, bytes | complex):
                return value
            case ast.Name(name) if name in self.names:
                return self._count_values(self.names[name])
            case ast.Name() | ast.Attribute() if path := self._resolve_import(node):
                return path
            case ast.Name("inf" | "nan" as name):
                return float(name)
            case ast.List(items):
                return [self.evaluate(item) for item in items]
            case ast.Tuple(items):
                return tuple(self.evaluate(item) for item in items)
            case ast.Dict(keys, values):
                return self._evaluate_mapping(list(zip(keys, values, strict=True)))
            case ast.Set([ast.Set([inner])]):  # mmengine's {{_base_.name}}
                return copy.deepcopy(self.evaluate(inner))
            case ast.Attribute(owner, name) if isinstance(mapping := self.evaluate(owner), dict):
                return mapping[name]
            case ast.Subscript(owner, key):
                return self.evaluate(owner)[self.evaluate(key)]
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.UnaryOp(operation, operand) if type(operation) in _ARITHMETIC:
                return _ARITHMETIC[type(operation)](self.evaluate(operand))
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                operands = self.evaluate(left), self.evaluate(right)
                for repeated, times in (operands, operands[::-1]) if isinstance(operation, ast.Mult) else ():
                    if isinstance(repeated, str | list | tuple):
                        self._count_values(repeated, max(times, 0))
                return self._count_values(_ARITHMETIC[type(operation)](*operands))
            case ast.JoinedStr(parts):
                return "".join(str(self.evaluate(part)) for part in parts)
            case ast.FormattedValue(inner, -1, None):
                return self.evaluate(inner)
            case ast.Call(ast.Name(name), arguments, keywords) if name in _FUNCTIONS:
                keyword_arguments = self._evaluate_mapping(
                    [(ast.Constant(k.arg) if k.arg else None, k.value) for k in keywords]
                )
                result = self._count_values(
                    _FUNCTIONS[name](*map(self.evaluate, arguments), **keyword_arguments), deep=False
                )
                return list(result) if isinstance(result, range) else result
            case ast.ListComp(item, loops):
                return self._evaluate_comprehension(item, loops)
            case ast.DictComp(key, item, loops):
                return dict(self._evaluate_comprehension(ast.Tuple([key, item]), loops))
        raise UnsupportedSyntaxError(node)

    def _resolve_import(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(name) if name not in self.names:
                return self.imports.get(name)
            case ast.Attribute(owner, name) if path := self._resolve_import(owner):
                return f"{path}.{name}"
        return None

    def _evaluate_comprehension(self, item: ast.expr, loops: list[ast.comprehension]) -> list[Any]:
        if not loops:
            return [self._count_values(self.evaluate(item))]
        if loops[0].ifs:
            raise UnsupportedSyntaxError(loops[0].ifs[0])
        outer_names, items = self.names, []
        self.names = dict(outer_names)
        self._count_values(outer_names, deep=False)
        for element in self.evaluate(loops[0].iter):
            self._assign_target(loops[0].target, self._count_values(element))
            items += self._evaluate_comprehension(item, loops[1:])
        self.names = outer_names
        return items

    def _evaluate_mapping(self, items: list[tuple[ast.expr | None, ast.expr]]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in items:
            result.update(
                {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
            )  # no key: **mapping
        return result

    def _count_values(self, value: Any, times: int = 1, deep: bool = True) -> Any:
        size = len(value) if isinstance(value, str | list | tuple | dict | range) else 0
        size = value.bit_length() ** 2 // 4096 if isinstance(value, int) else size
        self._value_count += (1 + size) * times
        if self._value_count > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values")
        if deep and isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self._count_values(item, times)
        return value


def read_config_file(path: Path, trust_code: bool = False) -> Config:
    try:
        return _interpret_file(path, []).names
    except UnsupportedSyntaxError as error:
        return _execute_config(path, str(path), error, trust_code)


def read_config_text(text: str, source: str, trust_code: bool = False) -> Config:
    location = f"{source} (its embedded config)"
    try:
        return _interpret_text(text, location, None, []).names
    except UnsupportedSyntaxError as error:
        return _execute_config(text, location, error, trust_code)


def _execute_config(config: Path | str, location: str, reason: UnsupportedSyntaxError, trust_code: bool) -> Config:
    if not trust_code:
        raise InputError(
            f"{location}: reading it would execute code, at {reason}. Pass a config of plain assignments with "
            "--config or, if you trust this one, pass --trust-code."
        ) from None
    from mmengine import Config as Reader

    try:
        with replace_pkg_resources():
            executed = Reader.fromfile(config) if isinstance(config, Path) else Reader.fromstring(config, ".py")
        return _copy_to_builtins(executed.to_dict())
    except Exception as error:
        raise InputError(f"{location}: the config raised {type(error).__name__}: {error}") from error


def _interpret_file(path: Path, visited_paths: list[Path]) -> ConfigInterpreter:
    visited_paths.append(path)
    if len(visited_paths) > _MAX_FILES:
        raise InputError(f"{visited_paths[0]}: more than {_MAX_FILES} _base_ files. Do they include each other?")
    try:
        with path.open("rb") as file:
            text = file.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}.") from None
    return _interpret_text(text, str(path), path.parent, visited_paths)


def _interpret_text(
    text: str | bytes, location: str, directory: Path | None, visited_paths: list[Path]
) -> ConfigInterpreter:
    if len(text) > limits.MAX_CONFIG_BYTES:
        raise InputError(f"{location}: a config contains at most {limits.MAX_CONFIG_BYTES:,} bytes.")
    try:
        return _interpret_statements(ast.parse(text).body, location, directory, visited_paths)
    except _INVALID_CONFIG_ERRORS as error:  # Python's parser raises the last two for deep nesting
        raise InputError(f"{location}: not a valid config: {type(error).__name__}: {error}.") from None


def _interpret_statements(
    statements: list[ast.stmt], location: str, directory: Path | None, visited_paths: list[Path]
) -> ConfigInterpreter:
    from mmengine import ConfigDict  # gives inherited values attribute access, `merge` and recursive `update`

    def read_base(path: Path) -> ConfigInterpreter:
        if directory is None:
            raise InputError(f"{location}: it needs its _base_ files. Pass the config with --config.")
        parent = _interpret_file(directory / path, visited_paths)
        parent.names = ConfigDict(parent.names)
        return parent

    base = ConfigDict()
    interpreter = ConfigInterpreter()
    for statement in statements:
        match statement:
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))], imports):
                for line in imports:
                    interpreter.import_from_base(line, read_base(_resolve_base_import(line)))
            case _:
                interpreter.execute_statement(statement)
        if isinstance(files := interpreter.names.get("_base_"), str | list | tuple):
            for name in to_list(files):
                dict.update(base, read_base(_resolve_base_name(name)).names)
            interpreter.names["_base_"] = base
    if interpreter.names.pop("_base_", None) is not None and interpreter.imports:  # in this style, imports are run
        raise UnsupportedSyntaxError(next(line for line in statements if isinstance(line, ast.Import | ast.ImportFrom)))
    interpreter.names = _merge_configs(_copy_to_builtins(base), _copy_to_builtins(interpreter.names))
    return interpreter


def _resolve_base_name(name: str) -> Path:
    if name.startswith("mmseg::"):
        return find_package_directory("mmseg") / ".mim" / "configs" / name.removeprefix("mmseg::")
    return Path(name)


def _resolve_base_import(line: ast.stmt) -> Path:
    """Return the file of a module that is imported under `read_base`."""
    if not (isinstance(line, ast.ImportFrom) and line.module):
        raise UnsupportedSyntaxError(line)
    parts = line.module.split(".")
    start = Path(*[".."] * (line.level - 1)) if line.level else find_package_directory(parts.pop(0))
    return start.joinpath(*parts).with_suffix(".py")


def _copy_to_builtins(value: Any, depth: int = 0) -> Any:
    """Copy a value into plain containers."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {_copy_to_builtins(key, depth + 1): _copy_to_builtins(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_copy_to_builtins(item, depth + 1) for item in value)
    return value


def _merge_configs(base: Config, overrides: Config) -> Config:
    """Apply mmengine's rule: mappings merge key by key, unless they say `_delete_=True`."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and key in base:
            replaces = value.get("_delete_") or not isinstance(base[key], dict)
            value = {name: item for name, item in value.items() if name != "_delete_"}
            value = value if replaces else _merge_configs(base[key], value)
        merged[key] = value
    return merged
