"""`--baseline`: loading the baseline's model, so that both models can be scored on the same perturbations.

A model is attacked like the checked one. A run is not attacked again: its model is looked up by its hashes.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from segguard.commands import references
from segguard.commands.inputs import Inputs, ModelLoader, load_inputs, open_model
from segguard.config.options import Options, describe_model
from segguard.engine.cluster import detect_cluster, resolve_device
from segguard.engine.pairing import reproduces_predictions
from segguard.engine.trainer import isolate_process_state
from segguard.errors import RunError, SegguardError
from segguard.gate.baseline import Baseline, create_incomparable_error, match_images, require_baseline_classes
from segguard.models.base import Model, NetworkModel
from segguard.models.class_merging import expand_classes
from segguard.models.loading import MODEL_SUFFIXES, ModelSource, is_function_name, is_served_model_url
from segguard.policy import ModelSettings, Policy, dump_policy
from segguard.results.report import Report
from segguard.results.store import ResultStore
from segguard.results.transfer import TransferSource
from segguard.utils.files import hash_files


class BaselineLoader:
    """Loads the baseline's model first, because an exported model takes its preprocessing from it."""

    def __init__(self, model_source: ModelSource, policy: Policy, options: Options, report: Report | None) -> None:
        """`report` is that of a baseline run, and None for a baseline model or without a baseline."""
        self._model_source, self._policy, self._options, self._report = model_source, policy, options, report
        self._name = describe_model(options.baseline)
        self._loaded: tuple[Model, ModelLoader] | None = None
        if report:
            self._loaded = next(self._find_run_models(report), None)
        elif options.baseline is not None:
            self._loaded = open_model(options.baseline, policy.model, policy.data.format, options)

    @property
    def attacks_model(self) -> bool:
        """Whether the baseline is a model, which `build_baseline` attacks."""
        return self._report is None and self._loaded is not None

    def load_inputs(self) -> Inputs:
        """Load the checked model and the data."""
        reference = self._loaded[0] if self._loaded else None
        return load_inputs(self._model_source, self._policy, self._options, reference=reference)

    def build_baseline(self, inputs: Inputs) -> Baseline | None:
        """Attack a baseline model, or pair a baseline run with its model."""
        if self._report:
            return self._pair_run(self._report, inputs)
        if self._loaded is None:
            return None
        model, loader = self._loaded
        loader = replace(loader, expanded_classes=inputs.model.classes)
        expanded = replace(inputs, model=self._expand_model(model, inputs), loader=loader)
        report = self._attack_model(expanded)
        run = TransferSource(self._name, report, ResultStore(Path(self._options.output)))
        return Baseline(run, model.classes, expanded.model)

    def validate_model(self, inputs: Inputs) -> None:
        """Reject a baseline model that cannot be compared, without attacking it."""
        if self._loaded:
            self._expand_model(self._loaded[0], inputs)

    def _expand_model(self, model: Model, inputs: Inputs) -> Model:
        """Return `model` with the class indices of the checked model, which may have more classes."""
        require_baseline_classes(self._name, model.classes, inputs.model.classes)
        model.set_pixel_format(inputs.dataset.pixel_format)
        return expand_classes(model, inputs.model.classes)

    def _attack_model(self, inputs: Inputs) -> Report:
        """The results share the output directory's store, so that `--resume` and all ranks find them."""
        options = replace(self._options, baseline=None, transfer_from=(), fail_fast=False, requires_verdict=False)
        run = references.create_run_info(self._options.baseline, self._policy, options)
        try:
            report = inputs.evaluate_model(Path(options.output), options, run=run)
            if not report.is_complete:
                raise RunError(report.error)
        except SegguardError as error:
            raise type(error)(f"The baseline {self._name} could not be attacked. {error}") from error
        inputs.model.to(torch.device("cpu"))  # the checked model needs the device's memory
        return report

    def _pair_run(self, report: Report, inputs: Inputs) -> Baseline:
        if report.verdict == "error" or not report.is_complete:
            raise create_incomparable_error(self._name, "it did not run to its end")
        assert report.clean is not None
        classes = tuple(report.clean.iou)
        model = self._loaded[0] if self._loaded else inputs.model
        if not _is_model_of(model, report):
            run = TransferSource(self._name, report, ResultStore(Path()))
            return Baseline(run, classes, unpaired_reason=f"no model with its hashes was found ({report.run.model})")

        run = TransferSource(self._name, report, references.open_baseline_store(self._options))
        match_images(run, inputs.dataset, classes != inputs.model.classes)  # changed data is not a changed model
        if not all(run.store.contains(round_.key, image.key) for round_ in report.rounds for image in report.images):
            return Baseline(run, classes, unpaired_reason="its results directory is missing or incomplete")
        expanded = self._expand_model(model, inputs)
        cluster = detect_cluster(self._options)
        device = cluster.get_local_device(resolve_device(self._options.device, cluster.processes_per_node))
        with isolate_process_state(device):
            is_reproduced = reproduces_predictions(model, inputs.dataset, run, torch.device(device))
        model.to(torch.device("cpu"))
        if not is_reproduced:
            return Baseline(run, classes, unpaired_reason="its model no longer gives its stored predictions")
        return Baseline(run, classes, expanded)

    def _find_run_models(self, report: Report) -> Iterator[tuple[Model, ModelLoader]]:
        """Yield each model that has the run's hashes when it is loaded with the run's settings."""
        stored_settings = report.run.policy.get("model", {})
        factory, current = stored_settings.get("factory"), dump_policy(self._policy)["model"]
        has_same_call = all(stored_settings.get(key) == current.get(key) for key in ("factory", "factory_kwargs"))
        if factory and not has_same_call and not self._options.trust_code:
            return  # a report is untrusted input, so it cannot choose the code to call or its arguments
        options = replace(self._options, config=report.run.config)
        for source in self._list_model_sources(report):
            with suppress(SegguardError, ValueError):
                settings = ModelSettings.model_validate(stored_settings)
                model, loader = open_model(source, settings, self._policy.data.format, options)
                if _is_model_of(model, report):
                    yield model, loader

    def _list_model_sources(self, report: Report) -> Iterator[str]:
        """Yield the run's own name for its model, then the files of the same hash in the related directories."""
        name = report.run.model
        if not _has_stored_weights(name) or report.run.model_in_memory:
            return
        checked_path = Path(describe_model(self._model_source)).resolve()
        if Path(name) != checked_path:  # the checked model is not loaded twice
            yield name
        directories = (references.get_report_path(Path(self._name)).parent, Path(name).parent, checked_path.parent)
        for directory in dict.fromkeys(directories):
            for path in sorted(directory.glob("*")):
                is_candidate = path.suffix in (*MODEL_SUFFIXES, Path(name).suffix) and path.resolve() != checked_path
                with suppress(OSError):
                    if is_candidate and path.is_file() and hash_files(path) == report.run.model_sha256:
                        yield str(path)


def _is_model_of(model: Model, report: Report) -> bool:
    """`config_sha256` covers the code: the old weights in new code would share that code's weaknesses."""
    run = report.run
    has_same_hashes = (model.sha256, model.config_sha256) == (run.model_sha256, run.config_sha256)
    return has_same_hashes and isinstance(model, NetworkModel) and _has_stored_weights(run.model)


def _has_stored_weights(model_name: str) -> bool:
    """The weights behind a server or a function can change without changing its hash."""
    return not is_served_model_url(model_name) and not is_function_name(model_name)
