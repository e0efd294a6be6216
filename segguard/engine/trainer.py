"""Creating a Lightning trainer for one device or for DDP, and restoring the process state that it changes."""

import logging
import pickle
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.seed import isolate_rng
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from segguard.engine.cluster import Cluster, parse_device_index
from segguard.errors import InputError, RunError, SegguardError
from segguard.models.inference.runtime import synchronize_precision_flags
from segguard.utils.files import write_atomically
from segguard.utils.overrides import temporary_attribute, temporary_environment
from segguard.utils.process import freeze_garbage_collector, manage_host_memory


def create_trainer(
    cluster: Cluster,
    device: str,
    callbacks: Sequence[pl.Callback],
    ddp_settings: Mapping[str, Any] = {},
    **settings: Any,
) -> pl.Trainer:
    """Return a trainer on the cluster's devices. `settings` and `ddp_settings` go to Lightning unchanged."""
    device_type, first_index, device_count = (
        torch.device(device).type,
        parse_device_index(device),
        cluster.processes_per_node,
    )
    strategy_class = _SpawnStrategy if cluster.spawns_workers else DDPStrategy
    strategy = strategy_class(**ddp_settings)
    defaults: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": False,
    }
    return pl.Trainer(
        accelerator=device_type,
        devices=list(range(first_index, first_index + device_count)) if device_type == "cuda" else device_count,
        num_nodes=cluster.world_size // device_count,
        strategy=strategy if cluster.world_size > 1 else "auto",
        plugins=[cluster.launcher or LightningEnvironment()],
        callbacks=list(callbacks),
        inference_mode=False,
        use_distributed_sampler=False,
        **defaults | settings,
    )


class _SpawnStrategy(DDPStrategy):
    def _configure_launcher(self) -> None:
        self._launcher = _WorkerLauncher(self, start_method="spawn")


class _WorkerLauncher(_MultiProcessingLauncher):
    """Raises a worker's error with its exit code, of which torch keeps only the text, and leaves no worker running."""

    def launch(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        device_type = "cpu" if isinstance(self._strategy.accelerator, CPUAccelerator) else "cuda"
        with tempfile.TemporaryDirectory(prefix="segguard-") as directory:
            error_path = Path(directory, "error.pickle")
            try:
                return super().launch(partial(_run_worker, function, device_type, error_path), *arguments, **keywords)
            except (ProcessRaisedException, ProcessExitedException) as error:
                if isinstance(error, ProcessRaisedException) and error_path.exists():
                    raise pickle.loads(error_path.read_bytes()) from None
                raise RunError(f"A worker failed: {error}") from None
            finally:
                with suppress(ValueError):  # the process object is already closed
                    self.kill(signal.SIGKILL)


def _run_worker(
    function: Callable[..., Any], device_type: str, error_path: Path, *arguments: Any, **keywords: Any
) -> Any:
    """Run in a spawned process, which inherits nothing from `isolate_process_state`."""
    try:
        with _suppress_library_output(), manage_host_memory(device_type):
            return function(*arguments, **keywords)
    except Exception as error:
        if not error_path.exists():  # the first error is the cause: it makes the other ranks' collectives fail
            write_atomically(error_path, pickle.dumps(_convert_worker_error(error)))
        raise


def _convert_worker_error(error: Exception) -> SegguardError:
    if isinstance(error, InputError):
        return InputError(error)
    return RunError(f"A worker failed: {type(error).__name__}: {error}")


@contextmanager
def isolate_process_state(device: str) -> Iterator[None]:
    """Silence Lightning, and restore the global state afterward: the process may be running a user's trainer."""
    device_type = device.partition(":")[0]
    with ExitStack() as stack:
        stack.enter_context(temporary_environment())
        stack.enter_context(freeze_garbage_collector())
        stack.enter_context(manage_host_memory(device_type))
        stack.enter_context(temporary_attribute(rank_zero_only, "rank", vars(rank_zero_only)["rank"]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(isolate_rng(include_cuda=device_type == "cuda"))
        stack.enter_context(_suppress_library_output())
        stack.enter_context(synchronize_precision_flags())
        if device_type == "cuda":  # Lightning selects its own device, and does not restore the previous one
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        yield


@contextmanager
def _suppress_library_output() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning_fabric|mmseg|mmcv|mmengine)\b")
        for name in ("pytorch_lightning", "lightning_fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
