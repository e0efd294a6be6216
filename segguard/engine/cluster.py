"""The device of a run, and this process's rank among those that torchrun or SLURM launched.

torch is imported inside the functions, so that a single process reports a policy error without importing it.
"""

import logging
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from segguard.config.options import Options
from segguard.errors import InputError
from segguard.utils.overrides import temporary_environment

if TYPE_CHECKING:
    from pytorch_lightning.plugins.environments import ClusterEnvironment

DEVICE_FILES = Path("/dev")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    processes_per_node: int = 1
    launcher: ClusterEnvironment | None = None  # of torchrun or SLURM; None if segguard starts its own workers

    @property
    def rank(self) -> int:
        return self.launcher.global_rank() if self.launcher else 0

    @property
    def world_size(self) -> int:
        return self.launcher.world_size() if self.launcher else self.processes_per_node

    @property
    def spawns_workers(self) -> bool:
        return self.launcher is None and self.world_size > 1

    def get_local_device(self, first_device: str) -> str:
        """Return this process's device, given the first device of its node."""
        local_rank = self.launcher.local_rank() if self.launcher else 0
        return "cpu" if first_device == "cpu" else f"cuda:{parse_device_index(first_device) + local_rank}"


def detect_cluster(options: Options) -> Cluster:
    """Lightning's own detection would also accept `sbatch` without `srun`, and wait for tasks that never start."""
    variables = {} if options.standalone else os.environ
    if "TORCHELASTIC_RUN_ID" in variables and int(variables["WORLD_SIZE"]) > 1:
        from pytorch_lightning.plugins.environments import TorchElasticEnvironment

        return Cluster(int(variables["LOCAL_WORLD_SIZE"]), TorchElasticEnvironment())
    if (task_count := int(variables.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        from pytorch_lightning.plugins.environments import SLURMEnvironment

        tasks_per_node = task_count // int(variables.get("SLURM_STEP_NUM_NODES", 1))
        with temporary_environment(SLURM_NTASKS_PER_NODE=str(tasks_per_node)):  # Lightning rejects --ntasks alone
            return Cluster(tasks_per_node, SLURMEnvironment(auto_requeue=False))
    return Cluster(options.devices)


def parse_device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def resolve_device(requested: str, count: int = 1) -> str:
    """Return "cpu", "cuda" or "cuda:N". Raise `InputError` unless `count` such devices exist."""
    import torch

    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", requested) or count < 1:
        raise InputError(f"Cannot run on {count} × '{requested}'. The device is auto, cpu, cuda or cuda:N.")
    visible_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = ("cuda" if visible_count else "cpu") if requested == "auto" else requested
    if device != "cpu":
        if visible_count < (required_count := parse_device_index(device) + count):
            raise InputError(
                f"The run needs {required_count} CUDA device(s), but torch {torch.__version__} sees {visible_count}. "
                "Check the driver and the torch build, or pass --device cpu to accept a much slower run."
            )
        _require_supported_architecture(device)
    if warning := describe_unused_gpu(requested):
        log.warning(warning)
    return device


def describe_unused_gpu(requested: str) -> str | None:
    """Return a warning if `auto` selects the CPU although the machine has an NVIDIA GPU that is not hidden."""
    import torch

    if requested != "auto" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or torch.cuda.is_available():
        return None
    if not (any(DEVICE_FILES.glob("nvidia[0-9]*")) or shutil.which("nvidia-smi")):
        return None
    cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is built for CPUs only"
    return (
        f"The run is on the CPU, although this machine seems to have an NVIDIA GPU: torch {torch.__version__} "
        f"{cause}. Install a torch build that matches the driver, or pass --device cpu."
    )


def _require_supported_architecture(device: str) -> None:
    import torch

    major, minor = torch.cuda.get_device_capability(device)
    architectures = [int(digits) for digits in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(architectures, default=0):
        raise InputError(
            f"torch {torch.__version__} needs a GPU of sm_{min(architectures)} or later, and this one is "
            f"sm_{major}{minor}. Install a torch build for an older CUDA, or pass --device cpu."
        )
