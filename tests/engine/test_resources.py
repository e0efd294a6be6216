"""Devices that torch cannot use, and work that does not fit in memory."""

import resource
import weakref
from contextlib import nullcontext

import pytest
import torch

from segguard import InputError, Report, RunError
from segguard.attacks.white_box.batch import ImageBatch
from segguard.engine import cluster, trainer
from segguard.engine.trainer import isolate_process_state
from segguard.models.inference.runtime import is_out_of_memory, use_full_precision
from segguard.results.store import ArchiveBuilder, StoreEntry
from segguard.utils import process as host_memory
from segguard.utils.overrides import temporary_attribute
from tests.support import toys

OUT_OF_MEMORY_MESSAGES = [
    "The following operation failed in the TorchScript interpreter.\nRuntimeError: CUDA out of memory. Tried to",
    "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Failed to allocate memory for requested buffer of size 1073741824",
    "upsample_bilinear2d_nhwc only supports output tensors with less than INT_MAX elements, but got [8, 256, 9, 9]",
]


class BatchLimitedModel(toys.VulnerableModel):
    def __init__(self, message):
        super().__init__()
        self.message = message

    def forward(self, images):
        if len(images) > 1:
            raise RuntimeError(self.message)
        return super().forward(images)


@pytest.mark.parametrize("message", OUT_OF_MEMORY_MESSAGES)
def test_a_batch_that_is_too_large_is_halved_in_the_same_mode(message, data, check):
    policy = toys.make_policy(data, ["pixle"], queries=3)
    assert (
        check(BatchLimitedModel(message), policy).run.search_paths
        == check(toys.VulnerableModel(), policy).run.search_paths
    )
    assert not is_out_of_memory(RuntimeError("expected 3 channels"))


class LargeAllocationModel(toys.VulnerableModel):
    def forward(self, images):
        torch.empty(1 << 31, dtype=torch.uint8)
        return super().forward(images)


def test_a_finished_search_is_freed_before_the_next_batch(data, check, monkeypatch):
    batches, live_counts, initialize = weakref.WeakSet(), [], ImageBatch.__init__

    def record_batch(batch, tasks):
        live_counts.append(len(batches))
        batches.add(batch)
        initialize(batch, tasks)

    monkeypatch.setattr(ImageBatch, "__init__", record_batch)
    check(toys.VulnerableModel(), toys.make_policy(data, ["auto"], queries=5), batch_size=1)
    assert len(live_counts) > 1 and not any(live_counts)


def test_out_of_memory_error_names_the_image(data, check, monkeypatch):
    monkeypatch.setattr(host_memory, "get_available_memory", lambda: 1 << 30)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(RunError, match=r"0.* \(48×40\) alone does not fit in the device's memory"):
        check(LargeAllocationModel(), toys.make_policy(data))
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_auto_device_warns_about_an_unused_gpu(data, check, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cluster, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia0").touch()
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["noise"]), device="auto")
    assert "NVIDIA GPU" in caplog.text and any("NVIDIA GPU" in warning for warning in report.warnings)
    assert cluster.describe_unused_gpu("cpu") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cluster.describe_unused_gpu("auto") is None


def test_unsupported_gpu_architecture_is_rejected(monkeypatch):
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (7, 0),
        "get_arch_list": ["sm_75"],
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(InputError, match="sm_75 or later, and this one is sm_70"):
        cluster.resolve_device("auto")


@pytest.mark.parametrize(("owner", "name"), [(StoreEntry, "write_archive"), (ArchiveBuilder, "add_candidate")])
def test_a_failed_background_write_fails_the_run(owner, name, data, check, monkeypatch):
    original, calls = getattr(owner, name), []

    def fail_once(*arguments):
        calls.append(None)
        if len(calls) == 6:  # the last image of the last round
            raise OSError("No space left on device")
        return original(*arguments)

    monkeypatch.setattr(owner, name, fail_once)
    with pytest.raises((RunError, InputError), match="No space left"):
        check(toys.VulnerableModel(), toys.make_policy(data, ["noise"]))
    assert Report.load("out").verdict == "error"


class DepthwiseBlurModel(toys.VulnerableModel):
    """Fails where oneDNN could hang."""

    def forward(self, images):
        kernel = images.new_zeros(3, 1, 15, 15)
        kernel[..., 7, 7] = 1
        blurred = torch.nn.functional.conv2d(images, kernel, padding=7, groups=3)
        if blurred.dtype == torch.bfloat16:
            pytest.fail("a wide depthwise convolution ran in bfloat16")
        return super().forward(blurred)


class AutocastBlurModel(DepthwiseBlurModel):
    def forward(self, images):
        with torch.autocast("cpu"):
            return super().forward(images)


def test_a_wide_depthwise_convolution_never_runs_in_bfloat16(data, check, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    policy = toys.make_policy(data, ["pixle"], queries=3)
    assert check(toys.VulnerableModel(), policy).run.search_paths == ["bf16"]
    assert check(DepthwiseBlurModel(), policy).run.search_paths == ["fp32, folded"]
    with pytest.raises(InputError, match=r"kernel size \(15, 15\) in bfloat16"):
        check(AutocastBlurModel(), policy)


def test_legacy_precision_flags_are_readable_after_the_new_ones_were_set():
    backends = torch.backends
    with (
        temporary_attribute(backends.cuda.matmul, "fp32_precision", "tf32"),
        temporary_attribute(backends.cudnn.conv, "fp32_precision", "ieee"),
    ):
        with isolate_process_state("cpu"):
            assert torch.get_float32_matmul_precision() == "high"  # Lightning reads it on a GPU
            with use_full_precision(torch.device("cpu")):
                assert not backends.cuda.matmul.allow_tf32 and not backends.cudnn.allow_tf32
        kernels = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        assert [kernel.fp32_precision for kernel in kernels] == ["tf32", "ieee", "tf32"]
    assert torch.get_float32_matmul_precision() == "highest" and backends.cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_current_cuda_device_is_restored(monkeypatch):
    selected = [1]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: selected[-1])
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(trainer, "isolate_rng", lambda **_: nullcontext())
    with isolate_process_state("cuda:0"):
        torch.cuda.set_device(0)
    assert torch.cuda.current_device() == 1
