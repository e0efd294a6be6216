"""Evaluating a loaded model: the attacks are planned, the engine runs them, and the gate's result becomes a report.

Every command evaluates through `evaluate_model`. It locks no directory, renders nothing and uploads nothing.
"""

import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.registry import TRANSFER
from segguard.attacks.settings import TransferSettings
from segguard.attacks.white_box.validation import InvalidGradientError
from segguard.config.options import Options
from segguard.data.dataset import SegmentationDataset
from segguard.engine.cluster import describe_unused_gpu, detect_cluster, resolve_device
from segguard.engine.datamodule import EvaluationContext, SampleReader
from segguard.engine.pairing import find_surrogate_mismatch, score_candidates
from segguard.engine.runner import RoundRunner
from segguard.engine.sanity_checks import validate_gradients
from segguard.engine.trainer import isolate_process_state
from segguard.errors import Cancelled, InputError, RunError, SegguardError, normalize_exception
from segguard.gate.baseline import Baseline, BaselineComparison
from segguard.gate.counts import RunCounts
from segguard.gate.validation import validate_universal_split
from segguard.gate.verdict import Gate
from segguard.models.base import Model
from segguard.planning import plan_attacks, plan_decision_based_attacks, plan_rounds
from segguard.policy import Policy, dump_policy
from segguard.results.report import ImageEntry, Report, RunInfo
from segguard.results.store import ResultStore, get_pattern_path, list_pattern_paths, read_pattern, write_pattern
from segguard.results.transfer import TransferSource, count_max_staged, stage_perturbations
from segguard.threats import parse_budget
from segguard.utils.files import hash_values
from segguard.utils.pixel_format import PixelFormat

_PACKAGES = ("segguard", "torch", "pytorch-lightning", "mmsegmentation", "onedl-mmsegmentation", "mlflow", "numpy")
_DEFAULT_OPTIONS = Options()

Failure = SegguardError | Cancelled


def evaluate_model(
    model: Model,
    dataset: SegmentationDataset,
    policy: Policy,
    store: ResultStore,
    options: Options = _DEFAULT_OPTIONS,
    *,
    baseline: Baseline | None = None,
    sources: Sequence[TransferSource] = (),
    load_model: Callable[[], Model] | None = None,
    run: RunInfo | None = None,
    prunes_store: bool = False,
    on_report: Callable[[Report, Failure | None], None] | None = None,
) -> Report:
    """Attack `model` as `policy` specifies, write the results to `store`, and return the report.

    Args:
        baseline: What regression rules compare with. Without it they stay untested. If it has a model, each of the
            two is scored on the perturbations found for either.
        sources: Other runs whose perturbations are tried too.
        load_model: A picklable loader of the same model, which further worker processes need.
        run: The run's id and command, if the caller has already announced them.
        prunes_store: Delete other runs' results from `store` once this run has a verdict or is complete.
        on_report: Called on rank zero with the report and any error, before that is raised and before the other
            ranks return: a launcher kills all ranks as soon as one exits with a nonzero code.

    Raises:
        SegguardError: There is no verdict. With `options.requires_verdict` off, a report that has all its metrics is
            returned instead.
    """
    with tempfile.TemporaryDirectory(prefix="segguard-") as staging_directory:
        evaluation = Evaluation(
            model, dataset, policy, store, options, Path(staging_directory), baseline, sources, load_model
        )
        if evaluation.cluster.rank > 0:
            return evaluation.run_other_rank()
        failure = None
        try:
            evaluation.run_rounds()
            evaluation.score_baseline()
        except BaseException as error:
            failure = normalize_exception(error)
    report, failure = evaluation.build_report(run or RunInfo.start(command="", model=model.source), failure)
    if prunes_store and (report.verdict != "error" or report.is_complete):
        evaluation.prune_store()
    if on_report:
        on_report(report, failure)
    if not isinstance(failure, Cancelled):
        evaluation.runner.broadcast(report)
    has_all_metrics = report.is_complete and isinstance(failure, InputError)
    if failure and report.verdict == "error" and (options.requires_verdict or not has_all_metrics):
        raise failure
    return report


def create_sample_reader(model: Model, dataset: SegmentationDataset, policy: Policy) -> SampleReader:
    object_classes = policy.get_reported_classes(model.classes)
    protected_classes = policy.get_critical_indices(model.classes)
    return SampleReader(dataset, len(model.classes), object_classes, policy.objects, protected_classes)


class Evaluation:
    """One process's part of an evaluation. Constructing it plans the rounds and validates the model's gradient."""

    def __init__(
        self,
        model: Model,
        dataset: SegmentationDataset,
        policy: Policy,
        store: ResultStore,
        options: Options,
        staging_directory: Path,
        baseline: Baseline | None = None,
        sources: Sequence[TransferSource] = (),
        load_model: Callable[[], Model] | None = None,
    ) -> None:
        self._start_time = time.perf_counter()
        self.model, self._dataset, self._policy, self._options = model, dataset, policy, options
        self._baseline, self._sources = baseline, sources
        self._paired_runs = [baseline.run] if baseline and baseline.model else []
        self.cluster = detect_cluster(options)
        self.device = resolve_device(options.device, self.cluster.processes_per_node)
        self._reader = create_sample_reader(model, dataset, policy)
        self._images = [
            ImageEntry(name=info.name, key=info.key, height=info.size[0], width=info.size[1], sequence=sequence)
            for info, sequence in zip(dataset.samples, dataset.sequences, strict=True)
        ]

        _validate_pixel_format(dataset.pixel_format, policy, sources)
        for name, scenario in policy.scenarios.items():
            if scenario.budget.universal:
                validate_universal_split(name, scenario, dataset)
        attacks, missing_gradients = self._plan_attacks()
        self._comparison = BaselineComparison(baseline, policy, attacks, dataset, model.classes) if baseline else None
        for name, cause in self._find_withheld_gradients(attacks):
            missing_gradients[name] = missing_gradients.get(name) or cause
        attacks += _plan_transfers(sources, self._paired_runs, policy, dataset, self._images, staging_directory)
        rounds = plan_rounds(attacks, policy, model, dataset, options)
        self.context = EvaluationContext(policy, self._reader, store, rounds, options, model.backward_mode)
        self.runner = RoundRunner(self.context, model, load_model or (lambda: model), self.cluster, self.device)

        image_keys = [image.key for image in self._images]
        counts = RunCounts(
            store,
            image_keys,
            model.classes,
            self._reader.object_classes,
            options.class_mean,
            dataset.sequences,
            dataset.clips,
            dataset.train_images,
        )
        self.gate = Gate(
            policy,
            rounds,
            counts,
            dataset.slices,
            model.source,
            self._comparison,
            options.fail_fast,
            options.requires_verdict,
            missing_gradients,
        )

    def run_rounds(self, round_count: int | None = None) -> None:
        """Run the first `round_count` rounds, by default all, or until the verdict is certain."""
        self.runner.run(self.gate.read_rounds, round_count)

    def score_baseline(self) -> None:
        """Score a paired baseline's model on all candidates of this run, which include its own perturbations."""
        self.gate.read_rounds()
        model, comparison = self._baseline and self._baseline.model, self._comparison
        if not (model and comparison and comparison.awaits_paired_counts and self.gate.has_all_rounds):
            return
        current, scenarios = self.gate.run, self._policy.scenarios
        entries = (round_.entry for round_ in current.rounds)
        rounds = [entry for entry in entries if entry.scenario is None or scenarios[entry.scenario].regresses]
        reader = create_sample_reader(model, self._dataset, self._policy)
        device = torch.device(self.cluster.get_local_device(self.device))
        with tempfile.TemporaryDirectory(prefix="segguard-") as directory, isolate_process_state(self.device):
            store = ResultStore(Path(directory))
            score_candidates(model, reader, self.context, rounds, store, device)
            counts = RunCounts(
                store,
                current.image_keys,
                model.classes,
                current.reported_classes,
                current.class_mean,
                current.sequences,
                train_images=current.train_images,
            )
            for entry in rounds:
                counts.rounds.append(counts.read_round(entry))
            comparison.read_paired_counts(counts)

    def run_other_rank(self) -> Report:
        """Process this rank's shard, then wait for rank zero's report, so that all ranks exit with the same code."""
        self.run_rounds()
        report: Any = self.runner.broadcast(None)
        if report.verdict == "error" and (self._options.requires_verdict or not report.is_complete):
            raise RunError(str(report.error))
        return report

    def prune_store(self) -> None:
        """Delete all rounds but this run's and those of a baseline model, which `--resume` can reuse."""
        keys = [round_.key for round_ in self.context.rounds]
        keys += [entry.key for run in self._paired_runs for entry in run.report.rounds]
        self.context.store.delete_rounds(keys, invert=True)

    def build_report(self, run: RunInfo, failure: Failure | None) -> tuple[Report, Failure | None]:
        """Report what was verified. Also return the error that left the report without a verdict, or incomplete."""
        if self.runner.has_started:
            self.gate.read_rounds()
        result, model, policy = self.gate.compute_result(), self.model, self._policy
        if self._comparison:
            self._comparison.record_looser_rules(result.scenarios)
        baseline_id = self._baseline.run.report.run.id if self._baseline else None  # which may lack an added image
        sources = [source for source in self._sources if source.report.run.id != baseline_id]
        source_errors = list(_find_incomplete_sources(sources, policy, self._images))
        errors = [*result.errors, *source_errors]
        verdict = result.verdict
        if isinstance(failure, Cancelled) or ((failure or source_errors) and verdict == "pass"):
            verdict = "error"
        if verdict == "error" and not failure:
            failure = errors.pop(0) if errors else RunError("The evaluation ended before all its rounds had run.")
        report = Report(
            verdict=verdict,
            name=policy.name,
            error=str(failure) if failure else None,
            upper_bounds=result.clean is not None and not result.complete,
            ground_truth=policy.data.ground_truth,
            class_mean=self._options.class_mean,
            warnings=[*map(str, errors), *self._collect_warnings(), *result.warnings],
            clean=result.clean,
            clean_counts=result.clean_counts,
            scenarios=result.scenarios,
            unprotected_classes=result.unprotected_classes,
            critical_classes=[model.classes[index] for index in self._reader.object_classes],
            palette=list(model.palette) if model.palette else None,
            reused_results=self.runner.reuse.result_count if self.runner.reuse else None,
            baseline=self._comparison.entry if self._comparison else None,
            run=self._complete_run_info(run, result.search_paths),
            images=self._images,
            rounds=result.rounds,
        )
        return report, failure

    def _plan_attacks(self) -> tuple[list[PlannedAttack], dict[str, str | None]]:
        """Return the attacks, and the gate's `missing_gradients`."""
        attacks = plan_attacks(self._policy, self.model)
        white_box_scenarios = {planned.scenario for planned in attacks if planned.attack.access == "gradients"}
        if not white_box_scenarios:
            return attacks, {}
        device = torch.device(self.cluster.get_local_device(self.device))
        try:
            with isolate_process_state(self.device):
                self.model.backward_mode = validate_gradients(self.model, self._reader, device)
        except InvalidGradientError as error:
            causes = {name: self._describe_missing_gradient(name, error, device) for name in white_box_scenarios}
            return plan_decision_based_attacks(self._policy, self.model), causes
        return attacks, {}

    def _find_withheld_gradients(self, attacks: Sequence[PlannedAttack]) -> Iterator[tuple[str, str | None]]:
        """A model without gradients would gain on a white-box baseline, unless that is a surrogate of it."""
        device = torch.device(self.cluster.get_local_device(self.device))
        white_box_scenarios = {planned.scenario for planned in attacks if planned.attack.access == "gradients"}
        for run in self._paired_runs:
            for name, scenario in self._policy.scenarios.items():
                is_withheld = scenario.regresses and name not in white_box_scenarios
                if is_withheld and run.report.scenarios[name].access == "gradients":
                    with isolate_process_state(self.device):
                        mismatch = find_surrogate_mismatch(self.model, self._dataset, run, name, device)
                    cause = f"the baseline had gradients, and is not a surrogate of it, because {mismatch}"
                    yield name, cause if mismatch else None

    def _describe_missing_gradient(self, scenario: str, error: Exception, device: torch.device) -> str | None:
        """Return None if a transfer source is a surrogate. Otherwise return `error`, and why each was rejected."""
        causes = [str(error)]
        for source, source_scenario in self._find_white_box_runs(scenario):
            with isolate_process_state(self.device):
                mismatch = find_surrogate_mismatch(self.model, self._dataset, source, source_scenario, device)
            if mismatch is None:
                return None
            causes.append(f"{source.name} is not a surrogate of this model, because {mismatch}")
        return "; ".join(causes)

    def _find_white_box_runs(self, scenario: str) -> Iterator[tuple[TransferSource, str]]:
        """Yield each source, with its scenario, that had gradients for this scenario's budget on all of its images."""
        budget = self._policy.scenarios[scenario].budget
        for source in (*self._sources, *self._paired_runs):
            if source.report.run.data_sha256 == self._dataset.sha256 and source.report.is_complete:
                for name in source.match_scenarios(scenario, budget.kind, budget.universal):
                    result = source.report.scenarios[name]
                    if result.access == "gradients" and parse_budget(result.budget) == budget:
                        yield source, name

    def _complete_run_info(self, run: RunInfo, search_paths: list[str]) -> RunInfo:
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        fields = {
            "seconds": time.perf_counter() - self._start_time,
            "model_sha256": self.model.sha256,
            "config_sha256": self.model.config_sha256,
            "trainable": self.model.trainable,
            "preprocessing_from": self.model.preprocessing_from,
            "data_sha256": self._dataset.sha256,
            "instances_sha256": self._dataset.instances_sha256,
            "pixel_format": self._dataset.pixel_format,
            "policy": dump_policy(self._policy),
            "seed": self._policy.seed,
            "device": "cpu" if self.device == "cpu" else torch.cuda.get_device_name(self.device),
            "workers": self.cluster.world_size,
            "search_paths": search_paths,
            "total_queries": self.runner.count_queries(),
            "versions": versions,
        }
        return RunInfo(**run.model_dump() | fields)  # validation redacts the credentials

    def _collect_warnings(self) -> Iterator[str]:
        yield from self._dataset.warnings
        if warning := describe_unused_gpu(self._options.device):
            yield warning
        if self._comparison:
            yield from self._comparison.collect_warnings()
        reuse = self.runner.reuse
        if reuse and reuse.rejection_reason:
            yield f"No stored result was reused: {reuse.rejection_reason}."
        elif reuse and reuse.image_count:
            yield (
                f"Reused {reuse.result_count} stored attack result(s), after predicting {reuse.image_count} stored "
                "image(s) again and getting the same labels."
            )


def _validate_pixel_format(pixel_format: PixelFormat, policy: Policy, sources: Sequence[TransferSource]) -> None:
    for scenario in policy.scenarios.values():
        scenario.budget.validate_pixel_format(pixel_format)
    for source in sources:
        if source.report.run.pixel_format != pixel_format:
            raise InputError(
                f"{source.name}: that run attacked {source.report.run.pixel_format} images, so its perturbations "
                f"cannot be transferred to {pixel_format} images."
            )


def _plan_transfers(
    sources: Sequence[TransferSource],
    paired_runs: Sequence[TransferSource],
    policy: Policy,
    dataset: SegmentationDataset,
    images: Sequence[ImageEntry],
    staging_directory: Path,
) -> list[PlannedAttack]:
    """Stage other runs' perturbations as one more attack in each scenario. Each of `sources` must have some."""
    attacks, used_names = [], set()
    for name, scenario in policy.scenarios.items():
        threat, directory, hashes = scenario.budget, staging_directory / hash_values(name), []
        for source in (*sources, *paired_runs) if threat.is_transferable else ():
            if threat.universal:
                source_hashes = _stage_patterns(source, name, threat.kind, dataset, directory, source in sources)
            else:
                source_hashes = stage_perturbations(source, name, threat.kind, images, directory)
            if source_hashes:
                hashes += source_hashes
                used_names.add(source.name)
        if hashes:
            settings = TransferSettings(directory=str(directory), sha256=hash_values(hashes))
            # With a limit, one source would displace another's perturbations.
            queries = 1 if threat.universal else 1 + count_max_staged(directory)
            attacks.append(PlannedAttack(name, TRANSFER, settings, threat, queries))
    for source in sources:
        if source.name not in used_names:
            raise InputError(
                f"{source.name}: there is nothing to transfer. That run must have attacked images of the same names "
                "and sizes, under a threat that this policy has too, and is universal in both or in neither; "
                "corruptions do not transfer."
            )
    return attacks


def _stage_patterns(
    source: TransferSource, scenario: str, threat: str, dataset: SegmentationDataset, directory: Path, is_required: bool
) -> list[str]:
    """Add a source's distinct universal perturbations of this image size to `directory`, and return their hashes."""
    scored_samples = [info for index, info in enumerate(dataset.samples) if index not in dataset.train_images]
    scored_groups = {group for info in scored_samples for group in (info.group, info.name)}
    staged_hashes, hashes = [read_pattern(path).sha256 for path in list_pattern_paths(directory)], []
    for source_scenario in source.match_scenarios(scenario, threat, universal=True):
        for pattern in source.read_patterns(source_scenario):
            if pattern.values.shape[:2] != dataset.samples[0].size:
                continue
            if is_required and (shared := scored_groups.intersection(pattern.train_groups)):
                raise InputError(
                    f"{source.name}: its universal perturbation was fitted on {min(shared)}, which scenario "
                    f"'{scenario}' scores. Check that model again on these images, or remove --transfer-from."
                )
            if pattern.sha256 not in staged_hashes:
                write_pattern(get_pattern_path(directory, len(staged_hashes)), pattern)
                staged_hashes.append(pattern.sha256)
            hashes.append(pattern.sha256)
    return hashes


def _find_incomplete_sources(
    sources: Sequence[TransferSource], policy: Policy, images: Sequence[ImageEntry]
) -> Iterator[InputError]:
    """Yield an error for each source without a complete run on all of `images`. It can show a breach, but no pass."""
    budgets = [scenario.budget for scenario in policy.scenarios.values() if scenario.budget.is_transferable]
    threats = {(budget.kind, budget.universal) for budget in budgets}
    for name in dict.fromkeys(source.name for source in sources):
        complete_runs = [
            source
            for source in sources
            if source.name == name
            and source.report.is_complete
            and any((result.threat, result.is_universal) in threats for result in source.report.scenarios.values())
        ]
        if complete_runs and all(budget.universal for budget in budgets):  # its patterns apply to any image
            continue
        covered_count = sum(any(run.find_image(image) is not None for run in complete_runs) for image in images)
        if covered_count < len(images):
            cause = f"covers {covered_count} of {len(images)} images" if complete_runs else "stopped early"
            yield InputError(
                f"--transfer-from {name}: that run {cause}, so it can show a breach but cannot support a pass. "
                "Complete it on the same images, without --fail-fast, or remove the option."
            )
