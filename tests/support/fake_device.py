"""A second device for machines that have none: tensors that report it, but store their values on the host.

Like CUDA, it rejects mixed devices and generators. It also rejects writes whose result CUDA leaves undefined, counts
kernel launches and synchronizations, and captures and replays graphs.
"""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
HOST = torch.device("cpu")
SYNCHRONIZING = {
    "_local_scalar_dense",
    "nonzero",
    "bincount",
    "masked_select",
    "equal",
    "_unique2",
    "unique_consecutive",
}
COPYING = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these take their indices from either device


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_values):
        layout = {
            "strides": host_values.stride(),
            "storage_offset": host_values.storage_offset(),
            "dtype": host_values.dtype,
        }
        on_device = torch.Tensor._make_wrapper_subclass(cls, host_values.shape, device=DEVICE, **layout)
        on_device.host_values = host_values
        return on_device

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        raise RuntimeError(f"{operation} ran after the fake device was closed")

    def __repr__(self):
        return f"FakeDeviceTensor{tuple(self.shape)}"

    def tolist(self):
        return self.cpu().tolist()


class Generator(torch.Generator):
    """Remembers the device that it was made for."""

    def __new__(cls, device=HOST):
        generator = super().__new__(cls)
        generator.on_device = torch.device(device) == DEVICE
        return generator


class FakeGraph:
    """Like a CUDA graph, it repeats the recorded operations on the recorded tensors, without the Python code."""

    replay_count = 0  # of all graphs

    def __init__(self):
        self.operations, self.overwritten = [], []

    def record(self, operation, arguments, keywords):
        values = dict(zip((argument.name for argument in operation._schema.arguments), arguments, strict=False))
        for argument in operation._schema.arguments:
            if argument.is_write and torch.is_tensor(target := (values | keywords).get(argument.name)):
                self.overwritten.append((target, target.clone()))
        result = operation(*arguments, **keywords)
        if not operation.is_view:
            self.operations.append((operation, arguments, keywords, result))
        return result

    def undo_writes(self):
        for target, values in reversed(self.overwritten):
            target.copy_(values)

    def replay(self):
        FakeGraph.replay_count += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for operation, arguments, keywords, result in self.operations:
                for target, values in zip(*map(tree_leaves, (result, operation(*arguments, **keywords))), strict=True):
                    if target is not values:
                        target.copy_(values)


class OperationInterceptor(TorchDispatchMode):
    waits = 0
    launch_count = 0
    _graph = None  # during a capture

    @contextmanager
    def capture_graph(self, graph, **_options):
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None
        graph.undo_writes()  # a capture executes nothing

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, keywords = operation.overloadpacket.__name__, dict(keywords or {})
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        reads_device = any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
        writes_device = keywords["device"] == DEVICE if keywords.get("device") else reads_device
        if not (reads_device or writes_device):
            return operation(*arguments, **keywords)
        _require_one_device(name, arguments, tensors)
        is_synchronizing = _is_synchronizing(name, arguments, writes_device)
        reads_host = name in (*COPYING, *INDEXING) and not all(
            isinstance(tensor, FakeDeviceTensor) for tensor in tensors
        )
        has_dynamic_shape = torch.Tag.dynamic_output_shape in operation.tags and name not in INDEXING
        if self._graph and (is_synchronizing or reads_host or has_dynamic_shape):
            raise RuntimeError(f"{name} is not permitted during a graph capture")
        self.waits += is_synchronizing
        self.launch_count += not operation.is_view
        host_values, host_keywords = tree_map_only(
            FakeDeviceTensor, lambda on_device: on_device.host_values, (arguments, keywords)
        )
        _require_unique_indices(name, host_values)
        host_keywords |= {"device": HOST} if "device" in keywords else {}
        result = (
            self._graph.record(operation, host_values, host_keywords)
            if self._graph
            else operation(*host_values, **host_keywords)
        )
        if not writes_device or (name == "copy_" and not isinstance(arguments[0], FakeDeviceTensor)):
            return result
        return return_and_correct_aliasing(
            operation, arguments, keywords, tree_map_only(torch.Tensor, FakeDeviceTensor, result)
        )


class FunctionInterceptor(TorchFunctionMode):
    """Checks generators, and makes on the host the tensors from Python data, which torch would leave empty."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        first = arguments[0] if arguments else None
        on_device = (
            torch.device(keywords["device"]) == DEVICE
            if keywords.get("device")
            else isinstance(first, FakeDeviceTensor)
        )
        if (generator := keywords.get("generator")) and getattr(generator, "on_device", False) != on_device:
            raise RuntimeError(f"{function.__name__} got a generator of another device")
        if on_device and function in (torch.tensor, torch.as_tensor):
            return function(*arguments, **keywords | {"device": HOST}).to(DEVICE)
        if on_device and function is torch.Tensor.new_tensor:
            return torch.tensor(arguments[1], dtype=keywords.get("dtype", first.dtype)).to(DEVICE)
        if on_device and function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            indices = tuple(_convert_index(index) for index in indices)
            values = (value if torch.is_tensor(value) else first.new_full((), value) for value in arguments[2:])
            return function(first, indices, *values)
        return function(*arguments, **keywords)


def _convert_index(index):
    if isinstance(index, list) or (getattr(index, "ndim", 0) and not torch.is_tensor(index)):
        return torch.as_tensor(index) if len(index) else torch.empty(0, dtype=torch.long)
    return index


def _require_one_device(name, arguments, tensors):
    if name in COPYING:
        return
    if name in INDEXING and isinstance(arguments[0], FakeDeviceTensor):
        tensors = [tensor for tensor in arguments[2:3] if torch.is_tensor(tensor)]
    if any(tensor.dim() and not isinstance(tensor, FakeDeviceTensor) for tensor in tensors):
        raise RuntimeError(f"{name} got tensors on two devices")


def _require_unique_indices(name, arguments):
    """Write in the opposite order too, and compare."""
    if name.rstrip("_") == "index_copy" or (name.rstrip("_") == "scatter" and torch.is_tensor(arguments[3])):
        target, axis, index, values = arguments[:4]
        write = getattr(target, name.rstrip("_"))
        if values.shape[axis] == index.shape[axis if index.dim() > 1 else 0]:
            backwards = write(axis, index.flip(axis if index.dim() > 1 else 0), values.flip(axis))
            torch.testing.assert_close(write(axis, index, values), backwards, msg=f"{name} got one index twice")


def _is_synchronizing(name, arguments, writes_device):
    masked = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return name in SYNCHRONIZING or masked or not writes_device


@contextmanager
def use_fake_device():
    """Make `DEVICE` usable, and yield the object that counts `launch_count` and the host's `waits`."""
    with pytest.MonkeyPatch.context() as patch, FunctionInterceptor(), OperationInterceptor() as operations:
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
        patch.setattr(torch.cuda, "graph", operations.capture_graph)
        patch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_, **__: None)
        yield operations
