"""`segguard harden`: tune an input filter, fine-tune a checkpoint, and keep the result only if it checks better."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from segguard.commands import references
from segguard.commands.baseline import BaselineLoader
from segguard.commands.compare import PairedModel, check_paired_models
from segguard.commands.dry_run import run_clean_round
from segguard.commands.inputs import load_inputs
from segguard.config.model import DEFAULT_FILTER_THRESHOLD, InputFilterSettings
from segguard.config.options import Options
from segguard.engine.cluster import detect_cluster, resolve_device
from segguard.engine.trainer import isolate_process_state
from segguard.errors import RunError
from segguard.models.base import NetworkModel
from segguard.models.loading import MODEL_SUFFIXES
from segguard.policy import Policy, PolicySource, dump_policy, load_policy
from segguard.reporting import console
from segguard.results.output_directory import require_check_directory
from segguard.results.report import Report
from segguard.tracking.training import TrainingLogger
from segguard.training.datamodule import load_training_data
from segguard.training.export import CheckpointWriter, create_checkpoint_writer, require_new_output_file
from segguard.training.module import TrainingConfig, TrainingDuration
from segguard.training.perturbation import plan_training_attacks
from segguard.training.selection import (
    MAX_RECOVERABLE_DROP,
    CleanLimit,
    FilterTrial,
    copy_weights,
    find_max_interpolation,
    interpolate_weights,
    list_rejection_causes,
    tune_input_filter,
)
from segguard.training.trainer import load_best_checkpoint, train_model
from segguard.training.validation import REQUIRED_MARGIN, ValidationResult
from segguard.utils.files import move_to_new_path, write_file
from segguard.utils.process import handle_signals

CHECK_NAMES = BEFORE, AFTER = "before", "after"
FILTER_SUFFIX = ".filter.json"
NO_IMPROVEMENT_EXIT_CODE = 1


@dataclass(frozen=True)
class HardenOptions:
    """The options of `segguard harden` that `segguard check` lacks."""

    train: Path
    output: Path
    duration: TrainingDuration | None  # None tunes the input filter alone
    max_clean_drop: float
    batch_size: int
    input_filter: bool = False

    def get_check_directory(self, name: str) -> Path:
        return self.unchecked_path.with_name(name)

    @property
    def unchecked_path(self) -> Path:
        """The path of the new weights until their check has accepted them."""
        return self.output.with_name(f"{self.output.name}.checks") / f"unchecked{self.output.suffix}"

    @property
    def filter_path(self) -> Path:
        """`output` itself, unless weights go there or it has a model's suffix."""
        if self.duration or self.output.suffix.lower() in MODEL_SUFFIXES:
            return self.output.with_name(self.output.name + FILTER_SUFFIX)
        return self.output


def harden_model(model: str, policy_source: PolicySource, settings: HardenOptions, options: Options) -> int:
    """Return the exit code."""
    # Without a baseline, regression rules stay untested.
    options = replace(options, first_baseline=options.baseline is None, requires_verdict=False)
    policy = references.load_gating_policy(policy_source, options)
    require_new_output_file(settings.output)
    for directory in map(settings.get_check_directory, CHECK_NAMES):
        require_check_directory(directory.parent, directory.name)
        references.reject_baseline_in_output(replace(options, output=directory))
    with handle_signals(), ExitStack() as resources:
        checkpoint_directory = resources.enter_context(tempfile.TemporaryDirectory(prefix="segguard-"))
        command = _HardenCommand(model, policy, settings, options, resources)
        try:
            command.improve_model(Path(checkpoint_directory))
            return command.check_models(policy_source) if command.cluster.rank == 0 else 0
        except BaseException:
            command.report_interruption()
            raise


def _delete_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _set_input_filter(policy: Policy, threshold: float) -> Policy:
    values = dump_policy(policy)
    return load_policy(values | {"model": values["model"] | {"input_filter": {"threshold": threshold}}})


class _HardenCommand:
    """Constructing it validates the model, both datasets and the policy, before any time is spent on training."""

    def __init__(
        self, model: str, policy: Policy, settings: HardenOptions, options: Options, resources: ExitStack
    ) -> None:
        self._model_source, self._policy, self._options = model, policy, options
        self._filter: FilterTrial | None = None
        self._writer: CheckpointWriter | None = None
        self._result: ValidationResult | None = None  # of the best trained weights
        self._has_weights = False  # at `unchecked_path`
        self._logger: TrainingLogger | None = None
        self.cluster = detect_cluster(options)
        self._device = resolve_device(options.device, self.cluster.processes_per_node)
        self._local_device = self.cluster.get_local_device(self._device)
        self._inputs = inputs = load_inputs(model, policy, options)
        if settings.input_filter:
            _set_input_filter(policy, DEFAULT_FILTER_THRESHOLD)  # rejects a scenario without an adaptive attack
            settings = settings if inputs.model.trainable else replace(settings, duration=None)
            require_new_output_file(settings.filter_path)
        self._settings = settings
        with isolate_process_state(self._device):
            if settings.duration:
                model_path = Path(str(inputs.loader.source))
                self._writer = create_checkpoint_writer(inputs.model, model_path, inputs.loader.spec, settings.output)
            plan_training_attacks(policy, inputs.model, queries=1)
            self._data = load_training_data(settings.train, policy, inputs.model)
        loader = BaselineLoader(model, policy, options, references.load_baseline_report(options))
        clean_round = run_clean_round(inputs, replace(options, device=self._local_device), loader)
        self._clean_limit = CleanLimit(resources.enter_context(clean_round), settings.max_clean_drop)
        for warning in self._data.dataset.warnings:
            console.print_warning(f"{settings.train}: {warning}")

    def improve_model(self, checkpoint_directory: Path) -> None:
        """Train if there is a duration. Without weights from that, the filter must meet the clean limit alone."""
        settings = self._settings
        trials = self._tune_filter() if settings.input_filter else []
        if settings.duration:
            self._select_filter(trials)
            self._train_weights(settings.duration, checkpoint_directory)
        if not self._has_weights:
            self._select_filter([trial for trial in trials if trial.clean_slack >= 0])
        if settings.input_filter and not self._filter and self.cluster.rank == 0:
            console.print_warning("No threshold of the input filter improves the model within --max-clean-drop.")

    def _tune_filter(self) -> list[FilterTrial]:
        self._print_line("Tuning the input filter.")
        model, device = self._inputs.model, torch.device(self._local_device)
        recoverable_drop = MAX_RECOVERABLE_DROP if self._settings.duration else 0
        with isolate_process_state(self._local_device):
            model.to(device)
            return tune_input_filter(self._policy, model, self._data, device, self._clean_limit, recoverable_drop)

    def _select_filter(self, trials: Sequence[FilterTrial]) -> None:
        """Give the model the first of `trials`, or else the policy's own filter."""
        self._filter = trial = next(iter(trials), None)
        selected = trial or self._policy.model.input_filter
        self._inputs.model.set_input_filter(selected.threshold if selected else None)
        if trial:
            self._print_line(f"The filter's threshold is {trial.threshold:g}: {trial.result}.")

    def _train_weights(self, duration: TrainingDuration, checkpoint_directory: Path) -> None:
        """Write the best weights so far to `unchecked_path`, even if the training is cancelled or fails."""
        try:
            self._train_model(duration, checkpoint_directory)
            self._write_unchecked_weights(checkpoint_directory, self._clean_limit.is_satisfied)
        except BaseException:
            self._write_unchecked_weights(checkpoint_directory, is_within_limit=lambda: True)
            raise

    def report_interruption(self) -> None:
        if self.cluster.rank == 0:
            path = self._settings.unchecked_path
            remainder = f" The weights so far are in {path}; they are unchecked, and may be worse than the original's."
            console.print_warning(f"{self._settings.output} was not written.{remainder * self._has_weights}")

    def check_models(self, policy_source: PolicySource) -> int:
        """Check the original and the result, write the result if it is better, and return the exit code."""
        if not (self._has_weights or self._filter):
            return self._report_rejection("no result improves on the original within the clean limit")
        self._print_line("Checking the original and the new model.")
        reports = self._run_checks(policy_source)
        before, after = reports[BEFORE], reports[AFTER]
        causes = list(list_rejection_causes(before, after, self._settings.max_clean_drop))
        if after.ground_truth == "prediction":
            console.print_warning(
                "Without annotations, the checks score each model against its own labels, and cannot show a clean loss."
            )
        if not self._options.quiet:
            console.print_hardening_summary(before, after)
        if self._logger:
            self._log_checks(self._logger, before, after)
        if causes:
            if self._has_weights:
                _delete_path(self._settings.unchecked_path)
            return self._report_rejection(f"on the gate's data, {', and '.join(causes)}")
        self._write_outputs()
        return 0

    def _write_outputs(self) -> None:
        """Write the filter first, since the weights are not valid without it."""
        settings = self._settings
        if self._filter:
            path = settings.filter_path
            values = InputFilterSettings(threshold=self._filter.threshold).model_dump()
            write_file(path, f"{json.dumps(values)}\n".encode())
            self._print_line(f"Wrote {path}. These metrics need that filter: deploy it, and set model.input_filter.")
        if self._has_weights:
            move_to_new_path(settings.unchecked_path, settings.output)
            self._print_line(f"Wrote {settings.output}.")

    def _train_model(self, duration: TrainingDuration, checkpoint_directory: Path) -> None:
        model, loader = self._inputs.model, self._inputs.loader
        model.to(torch.device("cpu"))  # the training needs the device's memory
        config = TrainingConfig(
            self._policy,
            self._data,
            loader,
            duration,
            self._settings.batch_size,
            self._filter.clean_slack if self._filter else self._settings.max_clean_drop,
            self._inputs.dataset,
            self._clean_limit.original_miou,
            model.filter_threshold,
        )
        self._logger = self._create_logger()
        train_model(config, checkpoint_directory, self.cluster, self._device, self._logger, self._options.quiet)

    def _write_unchecked_weights(self, checkpoint_directory: Path, is_within_limit: Callable[[], bool]) -> None:
        """Write the best checkpoint, interpolated with the original as far as `is_within_limit` requires."""
        if self.cluster.rank != 0 or not (best := load_best_checkpoint(checkpoint_directory)):
            return
        if self._filter and best.result.score <= best.original_result.score:
            console.print_warning(f"On the validation images, training adds nothing to the filter: {best.result}.")
            return
        model, self._result = self._inputs.model, best.result
        assert self._writer and isinstance(model, NetworkModel)
        original = copy_weights(model.network)
        try:
            fraction = find_max_interpolation(model.network, original, best.weights, is_within_limit)
        finally:
            model.to(torch.device("cpu"))
            model.network.load_state_dict(original)
        description = f"step {best.result.step} (on the validation images, {best.result})"
        if not fraction:
            console.print_warning(f"The weights of {description} exceed the clean limit on the gate's data.")
            return
        _delete_path(path := self._settings.unchecked_path)  # of an earlier, interrupted run
        self._writer.write_checkpoint(interpolate_weights(original, best.weights, fraction), path)
        self._has_weights = True
        self._print_line(f"Selected {description}, at {fraction:.0%} of its weight change.")
        if best.result.min_margin >= REQUIRED_MARGIN:
            self._print_line(f"On the validation images, every rule passes by {REQUIRED_MARGIN:g} or more.")

    def _report_rejection(self, cause: str) -> int:
        hint = "Train for longer, on more images, against a smaller budget, or with a larger --max-clean-drop."
        console.print_line(f"Nothing was written: {cause}. {hint}", "red")
        return NO_IMPROVEMENT_EXIT_CODE

    def _run_checks(self, policy_source: PolicySource) -> dict[str, Report]:
        """Check both models without the other ranks of torchrun or SLURM, which have exited."""
        devices = self._options.devices if self.cluster.spawns_workers else 1
        options = replace(self._options, prints_tables=False, standalone=True, devices=devices)
        settings, source = self._settings, self._model_source
        new_policy = _set_input_filter(self._policy, self._filter.threshold) if self._filter else self._policy
        self._inputs.model.to(torch.device("cpu"))
        before = load_inputs(source, self._policy, options, self._inputs)
        after = load_inputs(settings.unchecked_path if self._has_weights else source, new_policy, options, self._inputs)
        new_source = str(settings.output.resolve()) if self._has_weights else source  # which `replay` will load
        models = {
            BEFORE: PairedModel(source, before, settings.get_check_directory(BEFORE)),
            AFTER: PairedModel(new_source, after, settings.get_check_directory(AFTER)),
        }
        return check_paired_models(models, policy_source, options)

    def _print_line(self, text: str) -> None:
        if not self._options.quiet and self.cluster.rank == 0:
            console.print_line(text)

    def _create_logger(self) -> TrainingLogger | None:
        if self._options.mlflow and self.cluster.rank == 0:
            try:
                return TrainingLogger(self._policy.name, self._settings.output)
            except RunError as error:
                console.print_warning(f"{error} The training is not logged.")
        return None

    def _log_checks(self, logger: TrainingLogger, before: Report, after: Report) -> None:
        settings, data = self._settings, self._data
        parameters = {
            "train": str(settings.train),
            "training_images": len(data.training_samples),
            "held_out_images": len(data.validation_samples),
            "minutes": settings.duration and settings.duration.minutes,
            "steps": settings.duration and settings.duration.steps,
            "chosen_step": self._result and self._result.step,
            "batch_size": settings.batch_size,
            "workers": self.cluster.world_size,
            "max_clean_drop": settings.max_clean_drop,
        }
        try:
            logger.log_checks(parameters, before, after)
        except RunError as error:
            console.print_warning(f"{error} The checks are not logged.")
        else:
            self._print_line(str(logger.link))
