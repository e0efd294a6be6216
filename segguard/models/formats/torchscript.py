"""Loading TorchScript (scripted, traced or frozen), with access to tensor operations only.

The loader compiles the archive's source files and runs their `__setstate__` methods, so the source is screened as
text before loading. TorchScript has no `eval` and no computed attribute names: every operator or native class that
a file uses is named in its source.
"""

import io
import pickletools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.jit._serialization import load as load_script_module  # torch 2.16 has no public loader

from segguard.models.adapters import InputFormat
from segguard.models.checkpoint import freeze_network
from segguard.models.formats.graph import Graph, build_training_mode_error, build_untrusted_code_error, is_training_call
from segguard.models.inference.runtime import infer_channel_count
from segguard.models.spec import ModelSpec

# A trace records cuDNN's global settings as arguments of `_convolution`. `convolution` reads the current ones.
_CONVOLUTION_ARGUMENTS = "%input, %weight, %bias, %stride, %padding, %dilation, %transposed, %output_padding, %groups"
_TRACED_ARGUMENTS = f"{_CONVOLUTION_ARGUMENTS}, %benchmark, %deterministic, %cudnn_enabled, %allow_tf32"
_TRACED_CONVOLUTION, _PLAIN_CONVOLUTION = (
    f"graph({_TRACED_ARGUMENTS}):\n  %output = {call}\n  return (%output)"
    for call in (f"aten::_convolution({_TRACED_ARGUMENTS})", f"aten::convolution({_CONVOLUTION_ARGUMENTS})")
)

_SOURCE_MEMBER = re.compile(r"[^/]+/code/.+\.py")
_PICKLE_MEMBER = re.compile(r"[^/]+/(data|constants)\.pkl")
_DATA_MEMBER = re.compile(r"[^/]+/((data|constants)/\d+|byteorder|version|\.data/version)")

_STRING = r'"(?!"")(?:[^"\\\n]|\\.)*"'
_STRING_OR_GETATTR = re.compile(rf'(?<!\w)getattr\((?P<owner>[\w.]+), "(?P<attribute>[^"\\\n]*)"\)|{_STRING}')
_OPERATOR_NAMESPACES = "aten|prim|quantized|_quantized|prepacked|mkldnn_prepacked|torchvision"
_CLASS_NAMESPACES = "quantized|rnn|sparse|xnnpack|mkldnn"  # their classes contain packed weights
_FORBIDDEN_CODE = re.compile(
    "|".join(
        [
            r"""["'#\\].*|[^\n -~]""",  # torch writes none of these outside strings, and they could conceal code
            r"\bgetattr\b",  # with an attribute name that is not a plain literal
            r"\.\s*(save|from_file)\b",  # the two ATen operators that open files
            rf"(?<![\w.])ops\b(?! : |\.({_OPERATOR_NAMESPACES})\.(?!rpc_|PythonOp)\w)[.\w]*",
            r"\b__torch__(?!\.\w)|\b__torch__\.torch\b(?!\.\w)",  # an alias would evade the next pattern
            rf"\b__torch__\.torch\.classes\b(?!\.({_CLASS_NAMESPACES})\.\w)[.\w]*",
        ]
    ),
    re.ASCII,
)


def read_torchscript(path: Path, spec: ModelSpec) -> Graph:
    content = path.read_bytes() if spec.trust_code else _screen_archive(path, spec)

    @lru_cache(maxsize=1)
    def load_network(device: torch.device) -> nn.Module:
        return freeze_network(_load_without_traced_precision(content, device), spec)

    network = load_network(torch.device("cpu"))
    reject_training_traces(network, spec)
    return Graph(
        load_network, InputFormat(channel_count=infer_channel_count(network, spec.settings.get_channel_count()))
    )


def remove_traced_precision(network: nn.Module, spec: ModelSpec) -> nn.Module:
    """Return `network` with each TorchScript module that has traced convolutions replaced by a reloaded one.

    A deep copy shares its graphs and their compiled plans with the original, so it cannot be rewritten in place.
    """
    if not isinstance(network, torch.jit.ScriptModule):
        for name, child in list(network._modules.items()):
            network._modules[name] = None if child is None else remove_traced_precision(child, spec)
        return network
    if not any(graph.findNode("aten::_convolution") for graph in _iterate_graphs(network)):
        return network
    try:
        content = cast(Any, network)._c.save_to_buffer()
    except RuntimeError as error:
        raise spec.create_error(
            "its traced convolutions have a fixed TF32 setting, and the TorchScript module cannot be serialized to "
            f"remove it ({error}). Pass the module from before tracing."
        ) from error
    return freeze_network(_load_without_traced_precision(content, torch.device("cpu")), spec)


def _load_without_traced_precision(content: bytes, device: torch.device) -> nn.Module:
    """Load a module whose traced convolutions follow the current TF32 setting."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        network = load_script_module(io.BytesIO(content), map_location=device)
    for graph in _iterate_graphs(network):  # this must precede the first call or inlining
        torch._C._jit_pass_custom_pattern_based_rewrite_graph(_TRACED_CONVOLUTION, _PLAIN_CONVOLUTION, graph)
    return network


def _iterate_graphs(network: nn.Module) -> Iterator[Any]:
    for module in cast(Iterable[Any], nn.Module.modules(network)):
        for name in module._c._method_names():
            yield module._c._get_method(name).graph


def reject_training_traces(network: nn.Module, spec: ModelSpec) -> None:
    """A trace contains its layers' mode as constants, which `eval` does not change."""
    if not (isinstance(network, torch.jit.ScriptModule) and hasattr(network, "inlined_graph")):
        for child in nn.Module.children(network):
            reject_training_traces(child, spec)
        return
    for node in network.inlined_graph.nodes():
        if node.kind().startswith("aten::") and is_training_call(node.kind(), _get_arguments(node)):
            raise build_training_mode_error(node.kind(), spec)


def _get_arguments(node: Any) -> dict[str, Any]:
    if node.schema() == "(no schema)":
        return {}
    names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
    values = [value.toIValue() if value.node().kind() == "prim::Constant" else value for value in node.inputs()]
    return dict(zip(names, values, strict=False))


def _screen_archive(path: Path, spec: ModelSpec) -> bytes:
    """Return a copy of the archive that contains only its tensors and its screened code."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in dict.fromkeys(source.namelist()):
            if not any(pattern.fullmatch(name) for pattern in (_SOURCE_MEMBER, _PICKLE_MEMBER, _DATA_MEMBER)):
                continue
            content = source.read(name)
            for code in _extract_code(name, content):
                if match := _FORBIDDEN_CODE.search(code):
                    raise build_untrusted_code_error(f"{match[0][:80]!r} in {name}", spec)
            target.writestr(name, content)
    return copy.getvalue()


def _extract_code(name: str, content: bytes) -> Iterator[str]:
    """Yield a source file without its string literals, or the qualified name of each class in a pickle."""
    if _SOURCE_MEMBER.fullmatch(name):
        yield _STRING_OR_GETATTR.sub(_replace_literal, content.decode("latin-1"))
    elif _PICKLE_MEMBER.fullmatch(name):
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name == "GLOBAL":
                yield str(argument).replace(" ", ".")


def _replace_literal(match: re.Match[str]) -> str:
    return f"{match['owner']}.{match['attribute']}" if match["owner"] else " 0 "
