"""The Lightning trainer of `segguard harden`, its callbacks, and the checkpoint that it selects."""

import math
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, Timer, WeightAveraging
from pytorch_lightning.loggers import Logger
from torch import Tensor

from segguard.engine.callbacks import CancellationCallback, ConsoleProgressBar
from segguard.engine.cluster import Cluster
from segguard.engine.trainer import create_trainer, isolate_process_state
from segguard.errors import RunError
from segguard.models.inference.runtime import is_out_of_memory
from segguard.training.module import (
    RESULTS_KEY,
    SELECTION_METRIC,
    VALIDATION_TIME_FRACTION,
    HardeningModule,
    TrainingConfig,
    TrainingDuration,
)
from segguard.training.validation import ValidationResult

MAX_GRADIENT_NORM = 1.0
AVERAGED_FRACTION = 0.05  # the validated weights are about the mean over this last fraction of the steps
VALIDATION_POINTS = (0.1, 0.4, 0.7, 1.0)  # fractions of the training
MAX_VALIDATION_INTERVAL = 600  # seconds, which is what a cancellation can lose, unless validations are slow
CHECKPOINT_NAME = "best"


def train_model(
    config: TrainingConfig,
    checkpoint_directory: Path,
    cluster: Cluster,
    device: str,
    logger: Logger | None,
    quiet: bool,
) -> None:
    """However this ends, `load_best_checkpoint` finds the best weights so far in `checkpoint_directory`."""
    selection = ModelCheckpoint(
        checkpoint_directory,
        CHECKPOINT_NAME,
        monitor=SELECTION_METRIC,
        mode="max",
        save_weights_only=False,  # otherwise `NetworkAveraging` cannot substitute its weights
        save_on_train_epoch_end=False,
        enable_version_counter=False,
    )
    schedule = TrainingSchedule(config.duration)
    with isolate_process_state(device):
        torch.manual_seed(config.policy.seed)
        trainer = create_trainer(
            cluster,
            device,
            [CancellationCallback(), NetworkAveraging(), schedule, selection, ConsoleProgressBar(hidden=quiet)],
            logger=logger or False,
            max_epochs=1,
            max_steps=config.duration.steps or -1,
            num_sanity_val_steps=-1,  # validates the original weights
            gradient_clip_val=MAX_GRADIENT_NORM,
            benchmark=device != "cpu",
        )
        try:
            trainer.fit(HardeningModule(config))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"The training ran out of memory. Lower --batch-size from {config.batch_size}.") from error


@dataclass(frozen=True)
class BestCheckpoint:
    weights: dict[str, Tensor]  # a state dict of the model's `network`
    result: ValidationResult
    original_result: ValidationResult


def load_best_checkpoint(checkpoint_directory: Path) -> BestCheckpoint | None:
    """Return None if no trained weights have been validated."""
    path = checkpoint_directory / f"{CHECKPOINT_NAME}{ModelCheckpoint.FILE_EXTENSION}"
    if not path.exists():
        return None
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    weights = {name.removeprefix("network."): tensor for name, tensor in checkpoint["state_dict"].items()}
    original, *_, latest = (ValidationResult(**values) for values in checkpoint[RESULTS_KEY])
    return BestCheckpoint(weights, latest, original)


class TrainingSchedule(Timer):
    """Lightning's `max_time` timer, which also sets the module's progress and triggers its validations.

    A time-based `val_check_interval` reads each rank's own clock, so that ranks would validate at different steps.
    """

    def __init__(self, duration: TrainingDuration) -> None:
        self._max_steps = duration.steps or math.inf
        self._max_seconds = (1 - 2 * VALIDATION_TIME_FRACTION) * duration.seconds  # less the first and last validation
        super().__init__(timedelta(seconds=self._max_seconds) if duration.minutes else None, verbose=False)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._validation_start = time.monotonic()

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        now = time.monotonic()
        interval = max(MAX_VALIDATION_INTERVAL, (now - self._validation_start) / VALIDATION_TIME_FRACTION)
        self._validation_deadline = now + interval

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *arguments: Any) -> None:
        super().on_train_batch_end(trainer, module, *arguments)
        progress = min(max(self.time_elapsed() / self._max_seconds, trainer.global_step / self._max_steps), 1)
        is_due = any(module.progress < point <= progress for point in VALIDATION_POINTS)
        is_overdue = time.monotonic() > self._validation_deadline
        module.progress, should_validate = trainer.strategy.broadcast((progress, is_due or is_overdue))
        trainer.val_check_batch = 1 if should_validate else math.inf


class NetworkAveraging(WeightAveraging):
    """An average is better than the latest weights while the learning rate is high, as at a cancellation."""

    def __init__(self) -> None:
        super().__init__(use_buffers=False, multi_avg_fn=self._update_average)

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        """The module loads its network after this hook."""

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        container = pl.LightningModule()  # the base class copies it, so it omits the teacher and the data
        container.network = module.network
        super().setup(trainer, container.to(module.device), "fit")

    def on_train_batch_end(self, trainer: pl.Trainer, *arguments: Any) -> None:
        self._weight = min(1 / (AVERAGED_FRACTION * trainer.global_step), 1)
        super().on_train_batch_end(trainer, *arguments)

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """The module's hook of this name follows, and needs the averaged weights."""

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        super().on_validation_epoch_end(trainer, module)

    def _update_average(self, averages: list[Tensor], parameters: list[Tensor], _count: Tensor) -> None:
        torch._foreach_lerp_(averages, parameters, self._weight)
