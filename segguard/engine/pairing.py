"""Running a model on the perturbations that another run stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from segguard.attacks.sample import DevicePerturbation, compact_labels
from segguard.data.dataset import SegmentationDataset
from segguard.engine.datamodule import EvaluationContext, SampleReader
from segguard.engine.scoring import Scorer, Submission, describe_clean_result, score_submissions
from segguard.errors import RunError
from segguard.metrics.agreement import count_changes, predictions_agree
from segguard.models.base import Model
from segguard.results.report import ImageEntry, RoundEntry
from segguard.results.store import CompletedResult, ResultStore
from segguard.results.transfer import TransferSource
from segguard.threats import parse_budget

MIN_SURROGATE_MIOU = 0.85  # between the clean predictions of a surrogate and of its target
MIN_SURROGATE_CHANGE_IOU = 0.7  # between the pixels whose label the surrogate's perturbations change in each model


class PredictionPair(NamedTuple):
    """Two label maps of one image."""

    stored: np.ndarray  # from the other run
    current: np.ndarray


def score_candidates(
    model: Model,
    reader: SampleReader,
    context: EvaluationContext,
    rounds: Sequence[RoundEntry],
    destination: ResultStore,
    device: torch.device,
) -> None:
    """Score `model` on every candidate that `context` stored in `rounds`, which start with the clean round.

    The results have the same keys and order in `destination`, so equal predictions give exactly equal worst cases.
    `reader` must not be that of `context`, which caches the other model's clean predictions.
    """
    model.to(device)
    num_classes, (clean_round, *attack_rounds) = len(model.classes), rounds
    for info in reader.dataset.samples:
        if context.options.remaining_seconds <= 0:
            raise RunError("The time limit of --max-minutes was reached while the baseline was scored. Use --resume.")
        decoded = reader.decode(info)
        prediction = compact_labels(model.predict(decoded.to(device).image), num_classes).cpu().numpy()
        sample = reader.attach_prediction(decoded, prediction).to(device).make_sample()
        scorer = Scorer(sample, num_classes)
        clean = scorer.score_clean()
        clean_result = CompletedResult(describe_clean_result(sample, clean, context.policy), [clean])
        destination.get_entry(clean_round.key, info.key).write(clean_result)
        for round_ in attack_rounds:
            entry = context.store.get_entry(round_.key, info.key)
            threat, result = context.policy.scenarios[str(round_.scenario)].budget, entry.read_result()
            scored_candidates = []
            for index, candidate in enumerate(result.candidates):
                stored = entry.read_perturbation(index, sample.frame.image, threat, sample.frame.pixel_format)
                perturbation = DevicePerturbation.from_array(sample, stored.image, stored.parameters)
                ((_, scored),) = score_submissions(model, [Submission(scorer, perturbation, candidate)])
                scored_candidates.append(scored)
            destination.get_entry(round_.key, info.key).write(CompletedResult(result, scored_candidates))


def reproduces_predictions(
    model: Model, dataset: SegmentationDataset, source: TransferSource, device: torch.device
) -> bool:
    """Return whether `model` gives the predictions that `source` stored, since no hash covers all of its state."""
    return all(
        predictions_agree(*pair)
        for scenario in source.report.scenarios
        for pairs in predict_stored_images(model, dataset, source, scenario, device)
        for pair in pairs
    )


def predict_stored_images(
    model: Model, dataset: SegmentationDataset, source: TransferSource, scenario: str, device: torch.device
) -> Iterator[tuple[PredictionPair, PredictionPair]]:
    """Yield the clean and the attacked predictions of each image of `source`, at the worst case of `scenario`."""
    report, result = source.report, source.report.scenarios[scenario]
    threat = parse_budget(result.budget)
    selections = dict(zip(result.image_indices, result.worst_case.picks, strict=True))
    model.to(device)

    def predict_image(image: np.ndarray) -> np.ndarray:
        return model.predict(torch.tensor(image, device=device)).cpu().numpy()

    for info in dataset.samples:
        index = source.find_image(ImageEntry(name=info.name, key=info.key, height=info.size[0], width=info.size[1]))
        if index is None or index not in selections:
            continue
        image, image_key = dataset.load_sample(info)[0], report.images[index].key
        stored_clean = source.store.get_entry(report.rounds[0].key, image_key).read_prediction()
        clean = attacked = PredictionPair(stored_clean, predict_image(image))
        if (selection := selections[index]).attack:
            entry = source.store.get_entry(report.rounds[selection.round].key, image_key)
            attacked_image = entry.read_perturbation(selection.candidate, image, threat, dataset.pixel_format).image
            attacked = PredictionPair(entry.read_prediction(selection.candidate), predict_image(attacked_image))
        yield clean, attacked


def find_surrogate_mismatch(
    model: Model, dataset: SegmentationDataset, source: TransferSource, scenario: str, device: torch.device
) -> str | None:
    """Return why the model of `source` is not a surrogate of `model`, or None if it responds like `model`."""
    if source.report.clean is None or tuple(source.report.clean.iou) != model.classes:
        return "its classes differ"
    changes = np.zeros((3, len(model.classes)), np.int64)
    intersection = union = 0
    for clean, attacked in predict_stored_images(model, dataset, source, scenario, device):
        changes += count_changes(torch.tensor(clean.stored), torch.tensor(clean.current), len(model.classes)).numpy()
        is_changed_in_source, is_changed_in_model = attacked.stored != clean.stored, attacked.current != clean.current
        intersection += int(np.count_nonzero(is_changed_in_source & is_changed_in_model))
        union += int(np.count_nonzero(is_changed_in_source | is_changed_in_model))
    removed, added, areas = changes[:, changes.any(axis=0)]
    if (miou := float(np.mean((areas - removed) / (areas + added)))) < MIN_SURROGATE_MIOU:
        return f"its clean predictions have an mIoU of {miou:.2f} with this model's, below {MIN_SURROGATE_MIOU}"
    if intersection < MIN_SURROGATE_CHANGE_IOU * union:
        return (
            f"the pixels whose labels its perturbations change in the two models have an IoU of "
            f"{intersection / union:.2f}, below {MIN_SURROGATE_CHANGE_IOU}"
        )
    return None
