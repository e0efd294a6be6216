"""Loading a command's model and data once, and reporting every error in them that needs no model call."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from segguard.config.model import ModelSettings
from segguard.config.options import Options, describe_model
from segguard.data.dataset import SegmentationDataset
from segguard.data.layouts import STANDARD_CLASSES
from segguard.engine.datamodule import SampleReader
from segguard.engine.trainer import isolate_process_state
from segguard.evaluation import create_sample_reader, evaluate_model
from segguard.gate.validation import find_unannotated_rules
from segguard.models.base import Model, NetworkModel
from segguard.models.class_merging import expand_classes
from segguard.models.formats.mmseg.dataset import get_loader_options, get_metainfo
from segguard.models.loading import MODEL_SUFFIXES, ModelSource, load_model, open_model_dataset, resolve_data_settings
from segguard.models.spec import ModelSpec, SourceModel
from segguard.policy import Policy
from segguard.results.report import Report
from segguard.results.store import ResultStore
from segguard.tracking.download import download_model, is_model_uri


@dataclass(frozen=True)
class ModelLoader:
    """Loads the same model again, in a worker process."""

    source: ModelSource  # a local copy, for a model in MLflow
    spec: ModelSpec
    imports: Sequence[str]
    expanded_classes: tuple[str, ...] | None = None  # for a baseline: those of the checked model

    def __call__(self) -> Model:
        model = load_model(self.source, self.spec, self.imports)
        return expand_classes(model, self.expanded_classes or model.classes)


@dataclass(frozen=True)
class Inputs:
    """A loaded model, its hashed dataset, and the policy that they were loaded for."""

    model: Model
    loader: ModelLoader
    dataset: SegmentationDataset
    policy: Policy

    @cached_property
    def reader(self) -> SampleReader:
        return create_sample_reader(self.model, self.dataset, self.policy)

    def evaluate_model(self, output: Path, options: Options, **keywords: Any) -> Report:
        """Evaluate into the result store of `output`. The keywords are those of `evaluation.evaluate_model`."""
        store = ResultStore(output)
        return evaluate_model(self.model, self.dataset, self.policy, store, options, load_model=self.loader, **keywords)


def load_inputs(
    source: ModelSource, policy: Policy, options: Options, shared: Inputs | None = None, reference: Model | None = None
) -> Inputs:
    return open_inputs(*open_model(source, policy.model, policy.data.format, options, reference), policy, shared)


def open_inputs(model: Model, loader: ModelLoader, policy: Policy, shared: Inputs | None = None) -> Inputs:
    """Open the data of a loaded model. The dataset of `shared` is reused if both models read the files alike."""
    policy.get_reported_classes(model.classes)  # rejects an unknown class name before the data is hashed
    if shared and _describe_data_reading(shared.model, policy) == _describe_data_reading(model, policy):
        dataset = shared.dataset
        model.set_pixel_format(dataset.pixel_format)
    else:
        dataset = open_model_dataset(model, policy.data, policy.seed)
    if dataset.class_pixel_counts is not None:
        for error in find_unannotated_rules(policy, model.classes, {None: dataset.class_pixel_counts}):
            raise error
    return Inputs(model, loader, dataset, policy)


def load_all_inputs(sources: Sequence[ModelSource], policy: Policy, options: Options) -> list[Inputs]:
    """Load all models at once, so that an invalid file is reported before hours are spent on the others."""
    first = load_inputs(sources[0], policy, options)
    return [first, *(load_inputs(source, policy, options, first) for source in sources[1:])]


def open_model(
    source: ModelSource, settings: ModelSettings, layout: str, options: Options, reference: Model | None = None
) -> tuple[Model, ModelLoader]:
    """`reference` supplies the class names and the preprocessing that an exported or served model lacks."""
    name = describe_model(source)
    if isinstance(source, str | os.PathLike) and is_model_uri(name):
        source, name = download_model(name, MODEL_SUFFIXES)
    layout_classes = STANDARD_CLASSES.get(layout, ())
    if layout == "ade20k":
        layout_classes = get_metainfo({"test_dataloader": {"dataset": {"type": "ADE20KDataset"}}})["classes"]
    config = Path(options.config) if options.config else None
    spec = ModelSpec(name, settings, config, options.trust_code, reference.classes if reference else layout_classes)
    if isinstance(reference, NetworkModel) and reference.optimizable:  # not itself an export
        spec = replace(spec, exported_from=SourceModel.from_model(reference))
    loader = ModelLoader(source, spec, options.imports)
    with isolate_process_state("cpu"):  # building a network consumes random numbers
        return loader(), loader


def _describe_data_reading(model: Model, policy: Policy) -> tuple[Any, ...]:
    """Return everything about `model` that `open_model_dataset` depends on."""
    labels = model.classes, model.palette, model.merged_into, model.reduces_zero_label
    pixels = model.channel_count, model.max_bit_depth
    return *labels, *pixels, resolve_data_settings(model, policy.data), get_loader_options(model.config)
