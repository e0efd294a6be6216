"""Loading programs saved by `torch.export`, without executing code from the archive.

`torch.export.load` evaluates shape expressions and guards, interpolates names into generated code, calls any node
target, imports the types in a call signature, unpickles constants and loads compiled libraries. So every string in
the program is validated first, and torch receives a copy of the archive with only the program and its tensors.
"""

import io
import json
import operator
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map, tree_structure

from segguard.models.adapters import InputFormat
from segguard.models.formats.graph import Graph, build_training_mode_error, build_untrusted_code_error, is_training_call
from segguard.models.spec import ModelSpec
from segguard.utils.overrides import temporary_attribute, temporary_environment

_ACCELERATOR_DEVICE = re.compile(rb'\{"type": "(cuda|mps|xpu)", "index": (\d+|null)\}')
_CPU_DEVICE = b'{"type": "cpu", "index": null}'
_DEFAULT_MIN_BATCH_SIZE = 2  # what torch records for a dimension with no lower bound, which accepts 1 too

_PROGRAM_MEMBER = re.compile(r"[^/]+/models/model\.json|serialized_exported_program\.json")  # the second is torch 2.6's
_DATA_MEMBER = re.compile(
    r"[^/]+/(archive_format|archive_version|byteorder|\.data/\w+|version"
    r"|data/(weights|constants|sample_inputs)/(model\.pt|model_\w+_config\.json|weight_\d+|tensor_\d+))"
    r"|version|serialized_\w+\.pt"
)
_CODE_MEMBER = re.compile(r"/aotinductor/|_obj_\d")  # compiled libraries and pickled objects
_ANNOTATION_FIELDS = ("metadata", "treespec_namedtuple_fields")  # not needed to run the program, so removed
_EVALUATED_FIELDS = ("expr_str", "guards_code")

_QUOTED_NAMES = re.compile(r"(?<=Symbol\()'[a-z]+\d+'|(?<=Float\()'[\d.e+-]+'|(?<=L\[)'\w+'", re.ASCII)
_ARITHMETIC = re.compile(r"[\w .,()\[\]<>=!+*/%&|^~-]*", re.ASCII)
_SHAPE_IDENTIFIERS = re.compile(
    r"(s|u|zf|zuf)\d+|e\d*|L|size|stride|storage_offset|True|False|true|false|and|or|not|if|else|inf|(int_)?oo"
    r"|math|torch|max|min|abs|round|floor|ceil|ceiling|trunc|sqrt|log2|int|float|_?sym_[a-z0-9_]+"
    r"|Symbol|Integer|Rational|Float|integer|real|positive|nonnegative|precision|Add|Mul|Pow|Max|Min|Abs"
    r"|Eq|Ne|Lt|Le|Gt|Ge|Equality|Unequality|(Strict)?(Less|Greater)Than|And|Or|Not|Piecewise|ExprCondPair|Where"
    r"|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Python)?Mod|ModularIndexing|[LR]Shift|PowByNatural|FloatPow"
    r"|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|Identity|(OpaqueUnary|Bitwise)Fn_\w+"
)
_OPERATORS = re.compile(r"torch\.ops\.(aten|prims|torchvision|quantized_decomposed)\.(?!(from_file|save)\.)\w+\.\w+")
_OTHER_TARGETS = re.compile(
    r"_operator\.(getitem|eq|ne|le|ge|lt|gt|neg|pos|add|sub|mul|floordiv|truediv|mod|pow|and_|or_|[lr]shift)"
    r"|math\.(trunc|ceil|floor)|torch\._?sym_[a-z]+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|wrap_with_autocast|wrap_with_set_grad_enabled)"
)


def read_program(path: Path, spec: ModelSpec) -> Graph:
    program = _load_on_cpu(path, spec)
    _reject_training_mode(program, spec)
    image = _get_single_input(program, spec)
    input_format = InputFormat.from_declaration(image.shape, str(image.dtype).removeprefix("torch."), spec)
    if input_format.is_integer:
        _remove_dtype_assertions(program)

    def load_network(device: torch.device) -> Callable[[Tensor], Any]:
        network = move_to_device_pass(program, device).module().requires_grad_(False)
        if input_format.batch:
            return network
        return partial(_run_in_batches, network, *_get_batch_bounds(image))

    return Graph(load_network, input_format)


def _load_on_cpu(path: Path, spec: ModelSpec) -> ExportedProgram:
    """Load a program that was exported on any device. `torch.export.load` has no `map_location`."""
    archive = _replace_devices(path if spec.trust_code else _screen_archive(path, spec))
    # Without these, the loader unpickles archive members with no restriction.
    restrictions = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with (
        temporary_environment(**{} if spec.trust_code else restrictions),
        temporary_attribute(torch.serialization, "default_restore_location", lambda storage, _location: storage),
    ):
        return torch.export.load(archive)


def _replace_devices(archive: Path | io.BytesIO) -> io.BytesIO:
    copy = io.BytesIO()
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, _ACCELERATOR_DEVICE.sub(_CPU_DEVICE, content) if name.endswith(".json") else content)
    copy.seek(0)
    return copy


def _remove_dtype_assertions(program: ExportedProgram) -> None:
    """Let a program with a uint8 input accept the same values as floats, which can have a gradient."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    program.graph_module.recompile()


def _get_batch_bounds(image: Any) -> tuple[int, int | None]:
    """Return the minimum and maximum of the dynamic batch dimension of the fake tensor `image`."""
    dimension = image.shape[0].node
    bounds = dimension.shape_env.bound_sympy(dimension.expr)
    minimum = int(bounds.lower) if bounds.lower > _DEFAULT_MIN_BATCH_SIZE else 1
    return minimum, int(bounds.upper) if bounds.upper.is_Integer else None


def _run_in_batches(network: Callable[[Tensor], Any], minimum: int, maximum: int | None, inputs: Tensor) -> Any:
    """Run `network` on batches of `minimum` to `maximum` images, and concatenate their outputs."""
    batches = inputs.split(maximum or len(inputs))
    if len(batches) == 1 and len(inputs) >= minimum:
        return network(inputs)
    padding = inputs[:1].expand(max(minimum - len(batches[-1]), 0), -1, -1, -1)
    outputs = [network(batch) for batch in (*batches[:-1], torch.cat([batches[-1], padding]))]

    def concatenate_outputs(*values: Any) -> Any:
        has_batch_axis = isinstance(values[0], Tensor) and values[0].dim() > 0
        return torch.cat(values)[: len(inputs)] if has_batch_axis else values[0]

    return tree_map(concatenate_outputs, *outputs)


def _reject_training_mode(program: ExportedProgram, spec: ModelSpec) -> None:
    graphs = [module.graph for module in program.graph_module.modules()]
    for node in (node for graph in graphs for node in graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload):
            names = [argument.name for argument in node.target._schema.arguments]
            if is_training_call(node.target.name(), dict(zip(names, node.args, strict=False)) | node.kwargs):
                raise build_training_mode_error(node.target.name(), spec)


def _get_single_input(program: ExportedProgram, spec: ModelSpec) -> Tensor:
    """Reject any other input, also because torch writes the values and keys of inputs into code."""
    image, *_ = _get_fake_values(program, program.graph_signature.user_inputs)
    expected_structure = tree_structure(((image,), {}))
    structures = [program.call_spec.in_spec, tree_structure(program.example_inputs or ((image,), {}))]
    has_string_input = any(isinstance(node.meta["val"], str) for node in program.graph.find_nodes(op="placeholder"))
    if has_string_input or not isinstance(image, Tensor) or structures != [expected_structure] * 2:
        raise spec.create_error(
            "the program does not take the image alone. Export it with one tensor as its only, positional input."
        )
    return image


def _get_fake_values(program: ExportedProgram, names: Any) -> list[Any]:
    """Return the fake tensor, which has a shape and a dtype, for each named node."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [values.get(name) for name in names]


def _screen_archive(path: Path, spec: ModelSpec) -> io.BytesIO:
    """Return a copy of the archive that contains only its tensors and its validated program."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in dict.fromkeys(source.namelist()):
            if _CODE_MEMBER.search(name):
                raise build_untrusted_code_error(name, spec)
            if _PROGRAM_MEMBER.fullmatch(name):
                target.writestr(name, _screen_program(source.read(name), spec))
            elif _DATA_MEMBER.fullmatch(name):
                target.writestr(name, source.read(name))
    copy.seek(0)
    return copy


def _screen_program(content: bytes, spec: ModelSpec) -> str:
    def remove_annotations(section: dict[str, Any]) -> dict[str, Any]:
        return {key: {} if key in _ANNOTATION_FIELDS else value for key, value in section.items()}

    program = json.loads(content, object_hook=remove_annotations)
    for field, text in _iterate_strings(program):
        if not _FIELD_VALIDATORS.get(field, _is_name)(text):
            raise build_untrusted_code_error(f"{field}: {text[:80]!r}", spec)
    return json.dumps(program)


def _iterate_strings(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string in a JSON value, keys too, with the field that decides how torch uses it."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_strings(item, field)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield "expr_str" if field in (*_EVALUATED_FIELDS, "range_constraints") else "key", key
            yield from _iterate_strings(item, field if field in _EVALUATED_FIELDS else key)


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w*", text))


def _is_dotted_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w ./:+<=-]*", text)) and not re.search(r"__[a-z]+__", text)


def _is_shape_arithmetic(text: str) -> bool:
    unquoted = _QUOTED_NAMES.sub("0", text)  # sympy would evaluate any other string
    identifiers = re.findall(r"[A-Za-z_]\w*", unquoted)
    return bool(_ARITHMETIC.fullmatch(unquoted)) and all(map(_SHAPE_IDENTIFIERS.fullmatch, identifiers))


def _is_operator(text: str) -> bool:
    if not _OPERATORS.fullmatch(text):
        return bool(_OTHER_TARGETS.fullmatch(text))
    return isinstance(operator.attrgetter(text.removeprefix("torch."))(torch), torch._ops.OpOverload)


def _is_plain_signature(text: str) -> bool:
    """Check the JSON, itself containing JSON, that describes the containers around inputs and outputs."""
    if text.lstrip().startswith(("[", "{")):
        return all(_is_plain_signature(inner) for _, inner in _iterate_strings(json.loads(text)))
    return _is_dotted_name(text.strip('"')) and text != "default_factory_module"


_FIELD_VALIDATORS: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(_EVALUATED_FIELDS, _is_shape_arithmetic),
    **dict.fromkeys(("target", "as_operator"), _is_operator),
    **dict.fromkeys(("in_spec", "out_spec"), _is_plain_signature),
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "fqn", "torch_version"), _is_dotted_name),
    **dict.fromkeys(("as_string", "as_strings"), lambda _: True),  # an operator's argument, which torch quotes
    **dict.fromkeys(("as_float", "as_floats"), _is_dotted_name),  # "-Infinity"
}
