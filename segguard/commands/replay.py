"""`segguard replay`: rescore every stored perturbation, compare with the report, and export the images as files."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from segguard.commands.inputs import Inputs, open_inputs, open_model
from segguard.config.data import NO_SEQUENCES
from segguard.config.options import Options, PathLike
from segguard.data.export import contains_pixel_hash, encode_image, select_suffix
from segguard.data.io import read_image
from segguard.engine.cluster import resolve_device
from segguard.engine.resume import Rescorer
from segguard.engine.trainer import isolate_process_state
from segguard.errors import InputError, RunError, redact_exceptions
from segguard.gate.aggregation import compute_clean_metrics
from segguard.gate.counts import RunCounts
from segguard.gate.scenario import AttackTraits, ScenarioEvaluator
from segguard.metrics.iou import compute_miou
from segguard.models.fingerprint import is_user_code
from segguard.models.loading import ModelSource, validate_stored_model_name
from segguard.policy import Policy, load_policy
from segguard.reporting.formatting import is_awaiting_baseline
from segguard.results.report import REPORT_FILE, SKIPPED_CODES, CleanMetrics, Report, RuleResult, ScenarioResult
from segguard.results.store import ReportImageReader, ResultStore
from segguard.utils.files import escape_directory_name, require_local_path, require_writable, write_file
from segguard.utils.process import import_object

TOLERANCE = 1e-3  # other hardware may round a few pixels differently
_OBJECT_FIELDS = {"found", "lost", "pixels_to_hide", "tracks"}
_WORST_CASE_FIELDS = {"robust_miou": True, "iou": True, "objects": {"__all__": _OBJECT_FIELDS}}

CandidateIndex = tuple[int, int]  # the indices of a round and of a candidate in it
Destination = tuple[Path, Path]  # the directory that the user named, and a relative path


@redact_exceptions
def replay(
    output: PathLike,
    *,
    save_images: PathLike | None = None,
    save_worst: PathLike | None = None,
    save_objects: PathLike | None = None,
    model: ModelSource | None = None,
    **options: Any,
) -> float:
    """Return the largest difference from the report's metrics, or raise `RunError` if it exceeds rounding error.

    The verdict is recomputed too. `model` and the `config`, `data` and `baseline` options replace the report's paths
    when the files have moved. The baseline is needed only if the model took its preprocessing from it.
    """
    require_local_path(output)
    directory = Path(output)
    report = Report.load(directory / REPORT_FILE)
    if report.clean is None:
        raise InputError(f"{output}: the check ended before it scored anything, so there is nothing to replay.")
    settings = Options.from_keywords({"config": report.run.config, **options})
    policy = load_policy(report.run.policy, settings.data)
    if not any(image.sequence for image in report.images):  # older checks sampled Cityscapes without sequences
        policy = policy.model_copy(update={"data": policy.data.model_copy(update={"sequence_pattern": NO_SEQUENCES})})
    if not settings.trust_code:
        for factory in filter(None, (policy.model.factory, policy.data.factory)):
            _reject_code_from_report(directory, factory)
        if policy.model.factory and policy.model.factory_kwargs:
            _reject_library_call(directory, policy.model.factory)
    device, store = resolve_device(settings.device), ResultStore(directory)
    with isolate_process_state(device), tempfile.TemporaryDirectory(prefix="segguard-") as temporary_directory:
        inputs = _load_stored_inputs(report, model, policy, settings)
        _require_same_inputs(report, inputs)
        exporter = ImageExporter(
            ReportImageReader(report, store, inputs.dataset), save_images, save_worst, save_objects
        )
        exporter.validate_paths(policy.data.root)
        inputs.model.to(torch.device(device))
        rescorer = Rescorer(inputs.model, policy, inputs.reader, store, torch.device(device))
        replayed_store = ResultStore(Path(temporary_directory))
        _rescore_results(report, rescorer, replayed_store)
        clean, scenarios = _recompute_metrics(report, inputs, replayed_store)
        max_difference, path = max(_compare_metrics(report, clean, scenarios))
    exporter.write_images()
    if max_difference > TOLERANCE:
        raise RunError(f"The replay does not reproduce the report: {path} differs by {max_difference:.4f}.")
    for mismatch in _find_verdict_mismatches(report, scenarios):
        raise RunError(f"The replay does not reproduce the report's verdict '{report.verdict}': {mismatch}.")
    return max_difference


def _load_stored_inputs(report: Report, model: ModelSource | None, policy: Policy, options: Options) -> Inputs:
    reference = None
    if name := report.run.preprocessing_from:
        source = _validate_model_name(name, "baseline", options) if options.baseline is None else options.baseline
        reference, _ = open_model(source, policy.model, policy.data.format, options)
    elif report.baseline and report.clean and not policy.model.classes:  # a server can take its classes from it
        settings = policy.model.model_copy(update={"classes": tuple(report.clean.iou)})
        policy = policy.model_copy(update={"model": settings})
    source = _validate_model_name(report.run.model, "model", options) if model is None else model
    loaded, loader = open_model(source, policy.model, policy.data.format, options, reference)
    # Earlier releases gave every model the upper byte of a 16-bit image.
    loaded.max_bit_depth = min(loaded.max_bit_depth, report.run.pixel_format.bit_depth)
    return open_inputs(loaded, loader, policy)


def _validate_model_name(name: str, keyword: str, options: Options) -> str:
    """Return a `name` from the report if it can be loaded. Otherwise the caller must pass `keyword`."""
    if name.startswith("<"):
        raise InputError(f"The {keyword} was an object in memory. Pass it to segguard.replay as `{keyword}`.")
    validate_stored_model_name(name, options.trust_code)
    return name


def _reject_library_call(directory: Path, factory_name: str) -> None:
    """With arguments from a report, an installed function could do anything."""
    factory = import_object(factory_name)
    if not (is_user_code(factory) or (isinstance(factory, type) and issubclass(factory, nn.Module))):
        raise InputError(
            f"{directory}: replaying would execute code: the report passes model.factory_kwargs to {factory_name}, "
            "a function of an installed package. If you trust the directory, pass --trust-code."
        )


def _reject_code_from_report(directory: Path, factory: str) -> None:
    """A stored factory may be one of the user's own modules, but none that came with the report."""
    modules = factory.partition(":")[0].split(".")
    if modules[0] in sys.stdlib_module_names or "__main__" in modules:
        reason = "that module is in the standard library or is a main script"
    elif code_path := next(_find_importable_paths(directory), None):
        reason = f"the directory contains code ({code_path})"
    else:
        return
    raise InputError(
        f"{directory}: replaying would execute code: the report names the factory {factory}, and {reason}. If you "
        "trust the directory, pass --trust-code."
    )


def _find_importable_paths(directory: Path) -> Iterator[Path]:
    for parent, directory_names, file_names in os.walk(directory):
        for path in (Path(parent, name) for name in (*directory_names, *file_names)):
            if path.name.endswith(tuple(all_suffixes())) or (path.is_symlink() and path.is_dir()):
                yield path


def _require_same_inputs(report: Report, inputs: Inputs) -> None:
    if inputs.model.sha256 != report.run.model_sha256:
        raise InputError(f"{inputs.model.source}: not the weights that were checked. Name those with --model.")
    if inputs.dataset.sha256 != report.run.data_sha256:
        root = inputs.policy.data.factory or inputs.policy.data.root
        raise InputError(f"{root}: not the images and masks that were checked. Name those with --data.")


def _rescore_results(report: Report, rescorer: Rescorer, destination: ResultStore) -> None:
    for info in rescorer.reader.dataset.samples:
        for rescored in rescorer.rescore_sample(info, report.rounds):
            if rescored.round.scenario is None and not rescored.agrees:
                raise RunError(f"The replay does not reproduce the report: the clean labels of {info.name} differ.")
            destination.get_entry(rescored.round.key, info.key).write(rescored.completed)


def _recompute_metrics(
    report: Report, inputs: Inputs, store: ResultStore
) -> tuple[CleanMetrics, dict[str, ScenarioResult]]:
    """Evaluate the policy's scenarios on the results in `store`, against the baseline counts in `report`."""
    image_keys = [image.key for image in report.images]
    classes, sequences = inputs.model.classes, inputs.dataset.sequences
    run = RunCounts(
        store,
        image_keys,
        classes,
        inputs.reader.object_classes,
        report.class_mean,
        sequences,
        inputs.dataset.clips,
        inputs.dataset.train_images,
    )
    for entry in report.rounds:
        run.rounds.append(run.read_round(entry))
    run_date = datetime.fromisoformat(report.run.started).date()
    evaluator = ScenarioEvaluator(inputs.policy, run, inputs.dataset.slices, report.baseline, run_date)
    scenarios = {}
    for name in inputs.policy.scenarios:
        if (reported := report.scenarios.get(name)) is None:
            raise RunError(f"The replay does not reproduce the report: it lacks the policy's scenario '{name}'.")
        traits = {
            key: AttackTraits(attack.name, attack.version, attack.access, attack.searches)
            for key, attack in reported.attacks.items()
        }
        replayed = evaluator.evaluate_scenario(name, traits)
        # The report's own selection is scored, to show that its worst case is attained.
        selections = zip(replayed.image_indices, reported.worst_case.picks, strict=True)
        counts = np.sum([run.rounds[pick.round].counts[image, pick.candidate] for image, pick in selections], axis=0)
        always_included = run.select_counts([], replayed.image_indices).always_included
        replayed.worst_case.robust_miou = float(compute_miou(counts, always_included))
        scenarios[name] = replayed
    return compute_clean_metrics(run), scenarios


def _compare_metrics(
    report: Report, clean: CleanMetrics, scenarios: Mapping[str, ScenarioResult]
) -> Iterator[tuple[float, str]]:
    """Yield the absolute difference and the path of each metric."""
    assert report.clean is not None
    yield from _compare_values("clean", report.clean.model_dump(), clean.model_dump())
    for name, replayed in scenarios.items():
        reported = report.scenarios[name]
        yield from _compare_values(name, _extract_metrics(report, reported), _extract_metrics(report, replayed))


def _extract_metrics(report: Report, result: ScenarioResult) -> dict[str, Any]:
    fields: Any = {
        **dict.fromkeys(("clean", "scored_images"), True),
        "attacks": True,
        "severity_curve": True,
        "worst_case": _WORST_CASE_FIELDS,
        "slices": {"__all__": _WORST_CASE_FIELDS},
    }
    values = {rule.rule: rule.value for rule in result.rules if _is_recomputable(report, rule)}
    return result.model_dump(include=fields, exclude={"attacks": {"__all__": {"images"}}}) | values  # without counts


def _is_recomputable(report: Report, rule: RuleResult) -> bool:
    """Reports of release 0.1 do not contain the baseline's counts."""
    return not rule.compares or report.baseline is None or bool(report.baseline.counts)


def _find_verdict_mismatches(report: Report, scenarios: Mapping[str, ScenarioResult]) -> Iterator[str]:
    """Yield each reason why the report's rule results or its verdict do not follow from its metrics."""
    for name, result in scenarios.items():
        reported_rules = {rule.rule: rule for rule in report.scenarios[name].rules}
        for replayed in result.rules:
            reported, label = reported_rules.get(replayed.rule), f"{name}: {replayed.rule}"
            if reported is None or reported.threshold != replayed.threshold:
                yield f"{label} is missing, or its threshold is not the policy's"
            elif reported.waiver != replayed.waiver:
                yield f"{label} does not have the policy's waiver"
            elif (reported.passed is False) != _is_breached(reported, replayed):
                yield f"{label} is {'not ' if reported.passed is False else ''}breached"
            elif report.passed and not reported.cannot_fail and replayed.untested_code not in (None, *SKIPPED_CODES):
                yield f"{label} cannot be tested, because {replayed.untested}"
    if report.verdict == "fail" and not report.breaches:
        yield "no rule is breached"
    if report.passed:
        for name, rule in report.rules:
            if not rule.passed and not is_awaiting_baseline(report, rule):
                yield f"{name}: {rule.rule} {'is breached' if rule.passed is False else 'was not tested'}"
        attacks = [attack for result in scenarios.values() for attack in result.attacks.values()]
        if report.error or report.upper_bounds or not all(attack.finished for attack in attacks):
            yield "the check ended with an error, or before its attacks had finished"


def _is_breached(reported: RuleResult, replayed: RuleResult) -> bool:
    """The reported value decides if it differs from the replayed one, by rounding, across the threshold."""
    if reported.value is None:
        return replayed.passed is False
    is_beyond = _is_beyond_threshold(reported)
    if replayed.value is None or is_beyond != _is_beyond_threshold(replayed):
        return is_beyond
    return replayed.passed is False


def _is_beyond_threshold(rule: RuleResult) -> bool:
    return rule.is_beyond(rule.waiver.threshold if rule.waiver and not rule.waiver.expired else rule.threshold)


def _compare_values(path: str, reported: Any, replayed: Any) -> Iterator[tuple[float, str]]:
    """Walk two nested values. Any mismatch other than between floats counts as a difference of 1."""
    if isinstance(reported, dict) and isinstance(replayed, dict):
        for key, value in reported.items():
            yield from _compare_values(f"{path}.{key}", value, replayed.get(key))
    elif isinstance(reported, list) and len(reported) == len(replayed):
        for index, pair in enumerate(zip(reported, replayed, strict=True)):
            yield from _compare_values(f"{path}.{index}", *pair)
    elif isinstance(reported, float) and replayed is not None:
        yield abs(reported - float(replayed)), path
    else:
        yield float(reported != replayed), path


@dataclass(frozen=True)
class ImageExporter:
    """The `--save-*` options, which write adversarial examples outside the dataset."""

    image_reader: ReportImageReader
    attack_directory: PathLike | None
    worst_case_directory: PathLike | None
    object_directory: PathLike | None

    def validate_paths(self, data_root: PathLike | None) -> None:
        """Reject every path in the dataset or with a user's file, before any image is written."""
        data_directories = self._find_data_directories(data_root)
        for image_index in range(len(self.image_reader.report.images)):
            for (directory, name), candidate in dict(self._plan_files(image_index)).items():
                if data_directories.intersection((directory / name).resolve().parents):
                    raise InputError(f"{directory / name} is inside the data set. Save the images elsewhere.")
                require_writable(directory, name, partial(self._is_export, image_index, candidate))

    def write_images(self) -> None:
        for image_index in range(len(self.image_reader.report.images)):
            files = dict(self._plan_files(image_index))
            if not files:
                continue
            clean, _ = self.image_reader.load_clean_sample(image_index)
            for (directory, name), candidate in files.items():
                attacked = self.image_reader.load_attacked_image(image_index, *candidate, clean)
                content = encode_image(
                    attacked.astype(self.image_reader.dataset.pixel_format.storage_dtype), name.suffix
                )
                write_file(directory / name, content, partial(self._is_export, image_index, candidate))

    def _find_data_directories(self, data_root: PathLike | None) -> set[Path]:
        """Return the directories of the images and masks, and `data_root` unless it is the whole project."""
        directories: set[Path] = set()
        for info in self.image_reader.dataset.samples:
            depth = len(Path(info.name).parent.parts)
            for path in info.files.paths:
                directories.update(path.absolute().parents[: depth + 1])
        if data_root and not Path.cwd().is_relative_to(Path(data_root).resolve()):
            directories.add(Path(data_root))
        return {directory.resolve() for directory in directories}

    def _is_export(self, image_index: int, candidate: CandidateIndex, path: Path) -> bool:
        """Return whether `path` is an unedited export, or already has the pixels that would be written."""
        try:
            pixels = read_image(path, upright=False).pixels
        except InputError:
            return False
        if contains_pixel_hash(path, pixels):
            return True
        clean, _ = self.image_reader.load_clean_sample(image_index)
        return np.array_equal(pixels, self.image_reader.load_attacked_image(image_index, *candidate, clean))

    def _plan_files(self, image_index: int) -> Iterator[tuple[Destination, CandidateIndex]]:
        """Yield one image's files. An attack's later rounds have the same destination as its earlier ones."""
        report = self.image_reader.report
        dataset = self.image_reader.dataset
        source_name = Path(dataset.samples[image_index].name)
        file_name = source_name.with_suffix(select_suffix(source_name.suffix, dataset.pixel_format))

        def build_destination(directory: PathLike, *names: str) -> Destination:
            return Path(directory), Path(*map(escape_directory_name, names), file_name)

        scenarios = {
            name: scenario for name, scenario in report.scenarios.items() if image_index in scenario.image_indices
        }
        for round_index, entry in enumerate(report.rounds):
            if self.attack_directory and entry.scenario in scenarios and entry.attack:
                last_index = len(self.image_reader.get_entry(image_index, round_index).read_result().candidates) - 1
                yield build_destination(self.attack_directory, entry.scenario, entry.attack), (round_index, last_index)
        for name, scenario in scenarios.items():
            if self.worst_case_directory:
                selection = scenario.worst_case.picks[scenario.image_indices.index(image_index)]
                yield build_destination(self.worst_case_directory, name), (selection.round, selection.candidate)
            for class_name, metrics in scenario.worst_case.objects.items():
                for object_index, instance in enumerate(metrics.each):
                    if self.object_directory and instance.image == image_index and instance.hidden_by:
                        destination = build_destination(self.object_directory, name, class_name, str(object_index))
                        yield destination, (instance.hidden_by.round, instance.hidden_by.candidate)
