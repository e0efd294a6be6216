"""A differentiable torch surrogate of an ONNX graph, validated against ONNX Runtime.

The interpreter's first call for an input shape evaluates every node. Nodes that depend only on constants and shapes
run on the CPU, once. The other nodes are recorded as steps with their constant operands already on the device, so
later calls replay those steps with no transfer and no host synchronization.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.formats.onnx.layers import LAYER_OPERATORS
from segguard.models.formats.onnx.operators import TENSOR_OPERATORS, Operator
from segguard.models.formats.onnx.quantization import QUANTIZED_OPERATORS
from segguard.models.inference.runtime import use_full_precision

MIN_OPSET = 11
MAX_CACHED_PLANS = 16

_OPERATORS = TENSOR_OPERATORS | LAYER_OPERATORS | QUANTIZED_OPERATORS
_STANDARD_DOMAINS = ("", "ai.onnx")
_SHAPE_OPERATORS = ("Shape", "Size")
_PER_AXIS_SOFTMAX_OPSET = 13  # before it, Softmax normalizes over `axis` and all later axes
_QUANTIZE_OPERATORS = ("QuantizeLinear", "DynamicQuantizeLinear")
_LABEL_FORMAT_OPERATORS = ("Cast", "Identity", "Reshape", "Resize", "Squeeze", "Transpose", "Unsqueeze")


class SurrogateError(Exception):
    """The graph has no valid torch surrogate."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"cannot differentiate the ONNX graph: {cause}")


@dataclass(frozen=True)
class _Variable:
    """A reference to a value that depends on the input's pixels."""

    name: str


@dataclass
class _Step:
    function: Callable[..., Any]
    operands: list[Any]
    output_names: Sequence[str]
    released_names: list[str] = field(default_factory=list)  # variables that no later step reads

    def compute_outputs(self, variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = self.function(*(_resolve_operand(operand, variables) for operand in self.operands))
        return dict(zip(self.output_names, [results] if isinstance(results, Tensor) else results, strict=False))


@dataclass
class _Plan:
    """The steps for one input shape, and the operand for each requested output."""

    steps: list[_Step] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)


class Interpreter:
    """Computes the values named `output_names` from a float32 input. Every floating-point type becomes float32."""

    def __init__(self, model: onnx.ModelProto, input_name: str, output_names: Sequence[str]) -> None:
        self.opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS)
        if self.opset < MIN_OPSET:
            raise SurrogateError(f"its opset is {self.opset}, and the minimum is {MIN_OPSET}")
        self.graph = model.graph
        self.input_name = input_name
        self.output_names = output_names
        self.weights: dict[str, Tensor] = {}  # values that are the same for every input shape, on the CPU
        self.device_weights: dict[str, Tensor] = {}
        self._get_plan: Callable[[torch.Size], _Plan] = lru_cache(MAX_CACHED_PLANS)(lambda _shape: _Plan())

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        plan = self._get_plan(inputs.shape)
        variables = {self.input_name: inputs}
        if plan.outputs:
            for step in plan.steps:
                variables |= step.compute_outputs(variables)
                for name in step.released_names:
                    del variables[name]
        else:
            plan.steps, plan.outputs = _Tracer(self, variables).trace_graph()
        return {name: _resolve_operand(operand, variables) for name, operand in plan.outputs.items()}


class _Tracer:
    """Evaluates the graph once, adding each result that depends on the input's pixels to `variables`."""

    def __init__(self, interpreter: Interpreter, variables: dict[str, Tensor]) -> None:
        self._interpreter = interpreter
        self._variables = variables
        self._device = variables[interpreter.input_name].device
        self._constants: dict[str, Tensor] = {}  # the weights, and values that depend only on the input's shape
        self._steps: list[_Step] = []

    def trace_graph(self) -> tuple[list[_Step], dict[str, Any]]:
        self._evaluate_graph(self._interpreter.graph)
        outputs = {name: self._get_tensor_operand(name) for name in self._interpreter.output_names}
        last_readers = {
            operand.name: step for step in self._steps for operand in step.operands if isinstance(operand, _Variable)
        }
        for name in last_readers.keys() - outputs.keys():
            last_readers[name].released_names.append(name)
        return self._steps, outputs

    def _evaluate_graph(self, graph: onnx.GraphProto) -> None:
        weights = self._interpreter.weights
        for initializer in graph.initializer:
            if initializer.name not in weights:
                weights[initializer.name] = _convert_tensor(initializer)
            self._constants[initializer.name] = weights[initializer.name]
        for node in graph.node:
            with _report_node_errors(node):
                if node.op_type == "If":
                    self._evaluate_branch(node)
                else:
                    self._evaluate_node(node)

    def _evaluate_branch(self, node: onnx.NodeProto) -> None:
        condition = np.all(self._get_python_operand(node.input[0]))
        branch = read_attributes(node)["then_branch" if condition else "else_branch"]
        self._evaluate_graph(branch)
        for source, target in zip(branch.output, node.output, strict=True):
            self._evaluate_node(onnx.helper.make_node("Identity", [source.name], [target]), is_branch_output=True)

    def _evaluate_node(self, node: onnx.NodeProto, is_branch_output: bool = False) -> None:
        weights = self._interpreter.weights
        input_names = list(filter(None, node.input))
        depends_on_weights_only = not is_branch_output and all(name in weights for name in input_names)
        if depends_on_weights_only and all(name in weights for name in node.output):
            self._constants |= {name: weights[name] for name in node.output}
            return
        is_variable = any(name in self._variables for name in input_names)
        step = self._build_step(node, on_device=is_variable)
        results = step.compute_outputs(self._variables)
        if is_variable and node.op_type not in _SHAPE_OPERATORS:
            self._variables |= results
            self._steps.append(step)
        else:
            self._constants |= results
            if depends_on_weights_only:
                weights |= results

    def _build_step(self, node: onnx.NodeProto, on_device: bool) -> _Step:
        operator = _get_operator(node)
        attributes = read_attributes(node)
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        if node.op_type in ("Softmax", "LogSoftmax") and self._interpreter.opset < _PER_AXIS_SOFTMAX_OPSET:
            attributes = {"axis": 1, "flatten": True} | attributes
        operands: list[Any] = []
        for index, name in enumerate(node.input):
            if not name:
                operands.append(None)
            elif operator.tensor_count is not None and index >= operator.tensor_count:
                operands.append(self._get_python_operand(name))
            else:
                operands.append(self._get_tensor_operand(name) if on_device else self._constants[name])
        return _Step(partial(operator.function, **attributes), operands, list(node.output))

    def _get_python_operand(self, name: str) -> Any:
        if name in self._variables:
            raise NotImplementedError(f"its operand '{name}' depends on the input's pixels")
        return self._constants[name].tolist()

    def _get_tensor_operand(self, name: str) -> _Variable | Tensor:
        if name in self._variables:
            return _Variable(name)
        if name not in self._interpreter.weights:
            return self._constants[name].to(self._device)
        device_weights = self._interpreter.device_weights
        if name not in device_weights:
            device_weights[name] = self._constants[name].to(self._device)
        return device_weights[name]


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        match value := onnx.helper.get_attribute_value(attribute):
            case bytes():
                value = value.decode()
            case onnx.TensorProto():
                value = _convert_tensor(value)
        attributes[attribute.name] = value
    return attributes


def _get_operator(node: onnx.NodeProto) -> Operator:
    if node.domain not in (*_STANDARD_DOMAINS, "com.microsoft") or node.op_type not in _OPERATORS:
        raise NotImplementedError("the operator has no torch implementation in segguard")
    return _OPERATORS[node.op_type]


@contextmanager
def _report_node_errors(node: onnx.NodeProto) -> Iterator[None]:
    try:
        yield
    except SurrogateError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise SurrogateError(f"operator {node.op_type} (node '{node.name or node.output[0]}'): {error}") from error


def _resolve_operand(operand: Any, variables: Mapping[str, Tensor]) -> Any:
    return variables[operand.name] if isinstance(operand, _Variable) else operand


def _convert_tensor(tensor: onnx.TensorProto) -> Tensor:
    array = onnx.numpy_helper.to_array(tensor)
    if "float" in array.dtype.name:
        return torch.from_numpy(array.astype(np.float32))
    return torch.from_numpy(array.astype(np.int8) if array.dtype.name.endswith("int4") else array.copy())


@dataclass(frozen=True)
class _Tolerance:
    """How far an output of the surrogate may be from ONNX Runtime's."""

    max_relative_error: float  # the root mean square difference, over the standard deviation of the scores
    min_label_agreement: float  # a fraction of the pixels

    def compare_scores(self, actual: Tensor, expected: Tensor) -> str | None:
        if actual.shape != expected.shape:
            return f"its shape is {list(actual.shape)}, expected {list(expected.shape)}"
        actual, expected = actual.float(), expected.float()
        error = float((actual - expected).square().mean().sqrt() / expected.std(correction=0))
        if error <= self.max_relative_error or torch.allclose(actual, expected, rtol=1e-3):
            return None
        return f"the relative error is {error:.3g}, and the maximum is {self.max_relative_error}"

    def compare_labels(self, logits: Tensor, labels: Tensor) -> str | None:
        agreement = float((logits.argmax(1) == _get_label_maps(labels)).float().mean())
        return None if agreement >= self.min_label_agreement else f"only {agreement:.0%} of the labels are equal"


_FLOAT_TOLERANCE = _Tolerance(max_relative_error=0.02, min_label_agreement=0.95)
# One value that rounds differently changes all later layers, and ONNX Runtime's int8 kernels saturate on some CPUs.
_QUANTIZED_TOLERANCE = _Tolerance(max_relative_error=0.5, min_label_agreement=0.6)


@dataclass(frozen=True)
class _LabelSource:
    """The values from which a graph computes an output of labels."""

    scores: str
    class_axis: int = 1
    threshold: str | None = None  # for two classes: the label is `scores > threshold`

    def get_logits(self, values: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """Return B×C×H×W logits at the size of `labels`."""
        size = _get_label_maps(labels).shape[1:]
        scores = values[self.scores]
        if self.threshold is None:
            logits = scores.movedim(self.class_axis, 1)
        else:
            margin = _get_label_maps(scores - values[self.threshold])
            logits = torch.stack([torch.zeros_like(margin), margin], dim=1)
        return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="nearest")


class Surrogate:
    """Returns the outputs of `session` with gradients, and logits in place of an output of labels."""

    def __init__(
        self, path: Path, session: Callable[[Tensor], dict[str, Tensor]], input_name: str, output_names: Sequence[str]
    ) -> None:
        model = onnx.inliner.inline_local_functions(onnx.load(path, load_external_data=False))
        onnx.load_external_data_for_model(model, str(path.parent))
        producers = {name: node for node in model.graph.node for name in node.output}
        self._session = session
        self._output_names = output_names
        self._label_sources = {name: source for name in output_names if (source := _find_label_source(name, producers))}
        source_names = [name for source in self._label_sources.values() for name in (source.scores, source.threshold)]
        self._interpreter = Interpreter(model, input_name, [*output_names, *filter(None, source_names)])
        is_quantized = any(node.op_type in _QUANTIZE_OPERATORS for node in model.graph.node)
        self._tolerance = _QUANTIZED_TOLERANCE if is_quantized else _FLOAT_TOLERANCE
        self._validated_shapes: set[torch.Size] = set()

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        if inputs.shape not in self._validated_shapes:
            # The caller's BPDA mode must not see this extra forward pass.
            with torch._C.DisableTorchFunction(), use_full_precision(inputs.device):
                self._validate_outputs(inputs)
            self._validated_shapes.add(inputs.shape)
        return self._compute_outputs(inputs)

    def _compute_outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        values = self._interpreter(inputs.float())
        outputs = {name: values[name] for name in self._output_names}
        return outputs | {name: source.get_logits(values, values[name]) for name, source in self._label_sources.items()}

    def _validate_outputs(self, inputs: Tensor) -> None:
        expected_outputs = self._session(inputs)
        for name, actual in self._compute_outputs(inputs).items():
            compare = self._tolerance.compare_labels if name in self._label_sources else self._tolerance.compare_scores
            if difference := compare(actual.detach(), expected_outputs[name]):
                raise SurrogateError(f"output '{name}' disagrees with ONNX Runtime: {difference}")


def _get_label_maps(labels: Tensor) -> Tensor:
    """Return B×H×W for B×H×W, B×1×H×W or B×H×W×1."""
    return labels.squeeze(1).squeeze(-1) if labels.dim() == 4 else labels


def _find_label_source(output_name: str, producers: Mapping[str, onnx.NodeProto]) -> _LabelSource | None:
    node = producers.get(output_name)
    while node and node.op_type in _LABEL_FORMAT_OPERATORS:
        node = producers.get(node.input[0])
    if node and node.op_type in ("Greater", "GreaterOrEqual"):
        return _LabelSource(node.input[0], threshold=node.input[1])
    if not node or node.op_type != "ArgMax":
        return None
    activation = producers.get(node.input[0])
    scores = activation.input[0] if activation and activation.op_type in ("Softmax", "Sigmoid") else node.input[0]
    return _LabelSource(scores, read_attributes(node).get("axis", 0))
