"""A Lightning callback that logs robust mIoU during training, and gates the model when training ends."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import MLFlowLogger
from pytorch_lightning.trainer.states import TrainerFn
from torch import nn

from segguard.commands.check import run_library_check
from segguard.commands.inputs import Inputs, load_inputs, open_inputs, open_model
from segguard.commands.references import load_baseline_report, load_gating_policy
from segguard.config.options import Options
from segguard.errors import InputError, RunError, SegguardError
from segguard.models.inference.runtime import copy_module
from segguard.policy import Policy, PolicySource, dump_policy, load_policy
from segguard.reporting import console
from segguard.reporting.formatting import require_pass
from segguard.results.output_directory import HTML_FILE, require_check_directory
from segguard.results.report import Report
from segguard.tracking.client import sanitize_key
from segguard.tracking.upload import collect_tags, open_run
from segguard.utils.logging import redact
from segguard.utils.process import handle_signals

SHORT_CHECK_IMAGES = 16
SHORT_CHECK_QUERIES = 10
TAG_PREFIX = "segguard."


class SegguardCallback(pl.Callback):
    """Checks a copy of the trained module on rank zero, and raises `GateFailed` on a breach.

    Args:
        policy: As for `segguard.check`, whose other keywords are accepted too.
        ckpt_path: "best" gates the weights that a `ModelCheckpoint` selected by its `monitor`, or the final weights if
            none did. "last" always gates the final weights.
        every_n_epochs: Also run a short check at this interval, and log `segguard/SCENARIO/robust_miou`.
        network: Selects the module to attack, if the LightningModule's own `forward` is not it.
        fail: If false, a breach shows only in `report`.
    """

    def __init__(
        self,
        policy: PolicySource,
        *,
        ckpt_path: Literal["best", "last"] = "best",
        every_n_epochs: int | None = None,
        network: Callable[[Any], nn.Module] | None = None,
        fail: bool = True,
        **options: Any,
    ) -> None:
        if ckpt_path not in ("best", "last"):
            raise InputError(f"ckpt_path must be 'best' or 'last', not {ckpt_path!r}.")
        if every_n_epochs is not None and not (isinstance(every_n_epochs, int) and every_n_epochs > 0):
            raise InputError(f"every_n_epochs must be a positive integer or None, not {every_n_epochs!r}.")
        self._policy = load_gating_policy(policy, Options.from_keywords(options))
        self._policy_source, self._network, self._fail, self._keywords = policy, network, fail, options
        self._ckpt_path, self._every_n_epochs = ckpt_path, every_n_epochs
        self._short_inputs: Inputs | None = None  # of the last short check, whose dataset the next one reuses
        self._checked_step: int | None = None
        self.report: Report | None = None

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Report an error in the data, the model's description or an option now, and on every rank."""
        self._checked_step, message = None, None
        if trainer.is_global_zero:
            options = self._create_options(trainer)
            try:
                require_check_directory(Path(options.output))
                load_baseline_report(options)
                load_inputs(self._get_network(pl_module), self._policy, options)
            except InputError as error:
                message = str(error)
        if message := trainer.strategy.broadcast(message):
            raise InputError(message)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """`ModelCheckpoint` and `EarlyStopping` read their metric after either this hook or the next."""
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._log_metrics(trainer, pl_module)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._log_metrics(trainer, pl_module)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        self._short_inputs, options = None, self._create_options(trainer)
        loggers = [logger for logger in trainer.loggers if isinstance(logger, MLFlowLogger)]
        for logger in loggers:
            _set_tags(logger, {"verdict": "error"})  # it remains if the check raises
        self.report = run_library_check(self._select_network(trainer, pl_module), self._policy_source, options)
        for logger in loggers:
            _set_tags(logger, _collect_verdict_tags(self.report, options))
        if self._fail:
            require_pass(self.report)

    def _log_metrics(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._every_n_epochs is None:
            return
        if (trainer.current_epoch + 1) % self._every_n_epochs:
            for scenario in self._policy.scenarios:  # a monitor raises an error if its metric is missing
                trainer.callback_metrics.setdefault(_format_metric_name(scenario), torch.tensor(0.0))
        elif trainer.global_step != self._checked_step:
            metrics = self._run_short_check(trainer, module) if trainer.is_global_zero else {}
            self._checked_step = trainer.global_step
            module.log_dict(trainer.strategy.broadcast(metrics), sync_dist=True)

    def _run_short_check(self, trainer: pl.Trainer, module: pl.LightningModule) -> dict[str, float]:
        """Weights that cannot be evaluated, as is common early in training, score 0, so no monitor selects them."""
        policy = _shorten_policy(self._policy)
        options = self._create_options(trainer)
        options = replace(options, devices=1, resume=False, max_minutes=None, requires_verdict=False, quiet=True)
        try:
            with handle_signals(), tempfile.TemporaryDirectory(prefix="segguard-") as directory:
                model, loader = open_model(self._get_network(module), policy.model, policy.data.format, options)
                self._short_inputs = open_inputs(model, loader, policy, shared=self._short_inputs)
                results = self._short_inputs.evaluate_model(Path(directory), options).scenarios
        except SegguardError as error:
            console.print_warning(f"Epoch {trainer.current_epoch}: the robust mIoU is logged as 0. {error}")
            return {_format_metric_name(name): 0.0 for name in policy.scenarios}
        return {_format_metric_name(name): result.worst_case.robust_miou for name, result in results.items()}

    def _create_options(self, trainer: pl.Trainer) -> Options:
        device = trainer.strategy.root_device
        return Options(**{"device": str(device) if device.type == "cuda" else "cpu", **self._keywords}, standalone=True)

    def _get_network(self, module: pl.LightningModule) -> nn.Module:
        return self._network(module) if self._network else module

    def _select_network(self, trainer: pl.Trainer, trained: pl.LightningModule) -> nn.Module:
        best_path = _find_best_checkpoint(trainer) if self._ckpt_path == "best" else None
        if best_path is None:
            return self._get_network(trained)
        checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(best_path, weights_only=False)
        restored = copy_module(trained)
        restored.on_load_checkpoint(checkpoint)
        restored.load_state_dict(checkpoint["state_dict"], strict=restored.strict_loading)
        network = self._get_network(restored)
        if set(network.parameters()) & set(trained.parameters()):
            raise InputError(
                f"`network` returned a module with the final weights, not those of {best_path}. Select the module "
                "from its argument, as in `lambda module: module.net`, or pass ckpt_path='last'."
            )
        return network


def _find_best_checkpoint(trainer: pl.Trainer) -> str | None:
    """Return the path selected by the first `ModelCheckpoint` that monitors a metric."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.monitor and callback.best_model_path:
            return callback.best_model_path
    return None


def _format_metric_name(scenario: str) -> str:
    return f"segguard/{sanitize_key(scenario)}/robust_miou"


def _shorten_policy(policy: Policy) -> Policy:
    """Return `policy` without rules, on at most `SHORT_CHECK_IMAGES` images and `SHORT_CHECK_QUERIES` queries."""
    values: dict[str, Any] = dump_policy(policy) | {"report_only": True}
    values.pop("waivers", None)
    sample = policy.data.sample
    values["data"]["sample"] = min(sample, SHORT_CHECK_IMAGES) if isinstance(sample, int) else SHORT_CHECK_IMAGES
    for scenario in values["scenarios"].values():
        scenario |= {"thresholds": {}, "score_at": []}
        if "queries" in scenario["budget"]:
            scenario["budget"]["queries"] = min(scenario["budget"]["queries"], SHORT_CHECK_QUERIES)
    return load_policy(values)


def _collect_verdict_tags(report: Report, options: Options) -> dict[str, str]:
    """Return the verdict, and a link to the check's MLflow run or else to its HTML report."""
    check_tags = collect_tags(report)
    tags = {key: check_tags[key] for key in ("verdict", "verdict_line")}
    tags["link"] = report.run.mlflow_url or Path(options.output, HTML_FILE).resolve().as_uri()
    if options.mlflow:
        with suppress(RunError):  # the check has already warned that MLflow failed
            tags["run_id"] = open_run(report).run_id
    return tags


def _set_tags(logger: MLFlowLogger, tags: Mapping[str, str]) -> None:
    """An MLflow error changes no verdict."""
    try:
        for key, value in tags.items():
            logger.experiment.set_tag(logger.run_id, TAG_PREFIX + key, value)
    except Exception as error:
        console.print_warning(redact(f"The training run in MLflow was not tagged with the verdict: {error}"))
