"""Lightning callbacks for cancellation, progress and stopping early."""

import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
import rich.progress
from pytorch_lightning.callbacks import ProgressBar
from rich.console import Console

from segguard.config.options import Options
from segguard.engine.datamodule import EvaluationStep
from segguard.utils.logging import escape_ci_commands, escape_control_characters
from segguard.utils.process import install_signal_handlers, raise_if_cancelled

LOG_INTERVAL_SECONDS = 15
MIN_SECONDS_FOR_ESTIMATE = 3


class QueryCallback(pl.Callback):
    """A callback with a hook that is called within a test step, which may last for minutes."""

    def on_queries(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Called after each batch of model queries."""


class CancellationCallback(QueryCallback):
    """Replaces Lightning's signal handlers, which end a test loop or a training with exit code 0."""

    def setup(self, *_arguments: Any, **_keywords: Any) -> None:
        install_signal_handlers()

    def on_test_start(self, *_arguments: Any) -> None:
        install_signal_handlers()

    def on_train_start(self, *_arguments: Any) -> None:
        install_signal_handlers()

    def on_train_batch_start(self, *_arguments: Any, **_keywords: Any) -> None:
        raise_if_cancelled()

    def on_queries(self, *_arguments: Any, **_keywords: Any) -> None:
        raise_if_cancelled()

    def on_test_batch_end(self, *_arguments: Any, **_keywords: Any) -> None:
        raise_if_cancelled()


class ConsoleProgressBar(ProgressBar, QueryCallback):
    """Shows rank zero's progress on stderr: a bar in a terminal, and plain lines in a log.

    The module's `get_progress()` returns the completed fraction and a label.
    """

    def __init__(self, hidden: bool) -> None:
        super().__init__()
        self._hidden = hidden
        self._bar: rich.progress.Progress | None = None

    def disable(self) -> None:
        self._hidden = True

    def enable(self) -> None:
        self._hidden = False

    def on_test_start(self, *_arguments: Any) -> None:
        self._start_display()

    def on_train_start(self, *_arguments: Any) -> None:
        self._start_display()

    def on_queries(self, trainer: pl.Trainer, module: Any) -> None:
        self._update_display(*module.get_progress())

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, *_arguments: Any) -> None:
        self._update_display(*module.get_progress())

    def on_test_end(self, *_arguments: Any) -> None:
        self._stop_display()

    def on_train_end(self, *_arguments: Any) -> None:
        self._stop_display()

    def on_exception(self, *_arguments: Any) -> None:
        self._stop_display()

    def _start_display(self) -> None:
        self._start_time = self._log_time = time.monotonic()
        self._logged_label = ""
        if not self._hidden and sys.stderr.isatty() and not os.environ.get("CI"):
            _, *columns = rich.progress.Progress.get_default_columns()
            label_column = rich.progress.TextColumn("{task.description}", markup=False)
            self._bar = rich.progress.Progress(
                label_column, *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
            )
            self._task = self._bar.add_task("", total=1)
            self._bar.start()

    def _update_display(self, fraction: float, label: str) -> None:
        if self._bar:
            self._bar.update(self._task, completed=fraction, description=escape_control_characters(label))
        elif not self._hidden:
            self._log_progress(fraction, label)

    def _log_progress(self, fraction: float, label: str) -> None:
        now = time.monotonic()
        if label == self._logged_label and now - self._log_time < LOG_INTERVAL_SECONDS:
            return
        self._logged_label, self._log_time = label, now
        line, elapsed = f"[{fraction:4.0%}] {escape_control_characters(label)}", now - self._start_time
        if fraction and elapsed > MIN_SECONDS_FOR_ESTIMATE:
            line += f", {timedelta(seconds=round(elapsed * (1 / fraction - 1)))} left"
        print(escape_ci_commands(line), file=sys.stderr, flush=True)

    def _stop_display(self) -> None:
        if self._bar:
            self._bar.stop()


class EarlyStopCallback(pl.Callback):
    """Synchronizes the ranks after each round. Stops them if the verdict is certain, or at the time limit."""

    def __init__(self, should_stop: Callable[[int], bool], options: Options) -> None:
        """`should_stop` takes the number of finished rounds. Only rank zero calls it."""
        self._should_stop, self._options = should_stop, options

    def on_test_batch_end(
        self, trainer: pl.Trainer, _module: Any, _outputs: Any, step: EvaluationStep, *_arguments: Any
    ) -> None:
        if step.ends_round:
            trainer.strategy.barrier()
            is_certain = trainer.is_global_zero and self._should_stop(step.round_index + 1)
            should_stop = is_certain or self._options.remaining_seconds <= 0
            trainer.should_stop = trainer.strategy.reduce_boolean_decision(should_stop, all=False)
