"""Aggregation of counts into a report's metrics: those of each attack, and the worst case over all attacks."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from segguard.gate.counts import CandidateReference, RunCounts, ScenarioCounts
from segguard.metrics.iou import compute_iou, compute_miou
from segguard.metrics.objects import compute_min_pixel_count
from segguard.metrics.tracks import Observation, Predecessors, find_longest_run
from segguard.policy.rule_inputs import PooledMetric
from segguard.policy.schema import ObjectSettings
from segguard.results.report import (
    AttackedImage,
    ClassMetrics,
    ClassSelection,
    CleanMetrics,
    CloakingMetrics,
    CurvePoint,
    DetectedObject,
    MissedRun,
    ObjectMetrics,
    Selection,
    SizeBucket,
    SliceResult,
    TrackMetrics,
    WorstCase,
)
from segguard.results.store import ImageResult
from segguard.threats import Threat

GROUND_TRUTH, NEW_LABEL, WAS_CORRECT, PIXEL_COUNT = range(4)  # the columns of a table of label transitions
# Each bucket's minimum fraction of the image. A person of 0.1% of a 2048×1024 image is about 80 pixels tall.
SIZE_BUCKETS = {"small": 0.0, "medium": 0.001, "large": 0.01}


def compute_clean_metrics(run: RunCounts) -> CleanMetrics:
    total_counts = run.clean[run.list_scored_images()].sum(axis=0)
    return CleanMetrics(miou=compute_miou(total_counts), iou=_compute_class_ratios(total_counts, run.classes))


def compute_zero_budget_fractions(
    run: RunCounts, threat: Threat, image_indices: Sequence[int] | slice = slice(None)
) -> ClassMetrics:
    """For each reported class, return the fraction of the images containing it in which its cap is zero pixels."""
    areas = run.get_cap_areas(threat)[image_indices]
    caps = np.array([threat.compute_pixel_limits(row)[1] for row in areas])
    counts = np.stack([((areas > 0) & (caps == 0)).sum(axis=0), (areas > 0).sum(axis=0)], axis=-1)
    return _compute_class_ratios(counts[run.reported_classes], [run.classes[index] for index in run.reported_classes])


def _compute_class_ratios(
    counts: np.ndarray, classes: Sequence[str], always_included: np.ndarray | bool = False
) -> ClassMetrics:
    return dict(zip(classes, map(_convert_nan_to_none, compute_iou(counts, always_included)), strict=True))


def _convert_nan_to_none(value: np.ndarray | float) -> float | None:
    return None if math.isnan(value) else float(value)


def compute_attack_metrics(counts: ScenarioCounts) -> dict[str, Any]:
    """Return the measured fields of `AttackResult`. `counts` has the rounds of one attack."""
    curve, final_results = _compute_query_curve(counts), counts.rounds[-1].results
    step_count = max(len(result.reverted) for result in final_results)
    reverted_counts = [result.reverted + [0] * (step_count - len(result.reverted)) for result in final_results]
    return {
        **curve[-1].model_dump(exclude={"queries"}),
        "queries": curve[-1].queries
        if counts.is_universal
        else float(np.mean([result.queries for result in final_results])),
        "seconds": sum(result.seconds for round_ in counts.rounds[1:] for result in round_.results),
        "curve": curve,
        "reverted_per_step": np.mean(reverted_counts, axis=0).tolist(),
        "cloaking": _compute_cloaking_metrics(counts),
        "images": [_summarize_attacked_image(counts, index) for index in range(len(final_results))],
    }


def _list_attack_history(counts: ScenarioCounts, image_index: int) -> list[CandidateReference]:
    """Return the clean image, and then the attack's best candidate at each scored query count."""
    attacked = [reference for reference in counts.list_candidates(image_index) if not reference.candidate.extra]
    return [CandidateReference(counts.rounds[0], image_index, 0), *attacked]


def _summarize_attacked_image(counts: ScenarioCounts, image_index: int) -> AttackedImage:
    final = _list_attack_history(counts, image_index)[-1]
    return AttackedImage(
        queries=counts.rounds[-1].results[image_index].queries,
        sparsity=final.candidate.sparsity,
        counts={name: pair for name, pair in zip(counts.classes, final.counts.tolist(), strict=True) if any(pair)},
    )


def _compute_query_curve(counts: ScenarioCounts) -> list[CurvePoint]:
    histories = [_list_attack_history(counts, image_index) for image_index in range(len(counts.image_indices))]
    # The curve has every scored query count, but not the count at which a single image ended early.
    query_counts = {reference.candidate.queries for history in histories for reference in history[:-1]}
    query_counts.add(max(history[-1].candidate.queries for history in histories))
    curve = []
    for query_count in sorted(query_counts):
        latest = [
            [reference for reference in history if reference.candidate.queries <= query_count][-1]
            for history in histories
        ]
        total_counts = np.sum([reference.counts for reference in latest], axis=0)
        point = CurvePoint(
            queries=query_count,
            robust_miou=compute_miou(total_counts, counts.always_included),
            iou=_compute_class_ratios(total_counts, counts.classes, counts.always_included),
            sparsity=np.mean([reference.candidate.sparsity for reference in latest]),
        )
        curve.append(point)
    return curve


def _compute_cloaking_metrics(counts: ScenarioCounts) -> list[CloakingMetrics]:
    fractions_by_target = defaultdict(list)
    for result in counts.rounds[-1].results:
        for candidate in result.candidates:
            if candidate.target is not None and candidate.epsilon is not None:
                fractions_by_target[candidate.target, candidate.epsilon].append(
                    (candidate.cloaked, candidate.preserved)
                )
    rows = []
    for (class_index, epsilon), fractions in sorted(fractions_by_target.items()):
        cloaked, preserved = np.array(fractions).T
        row = CloakingMetrics(
            class_name=counts.classes[class_index],
            epsilon=epsilon,
            images=len(fractions),
            cloaked_mean=cloaked.mean(),
            cloaked_std=cloaked.std(),
            preserved_mean=preserved.mean(),
            preserved_std=preserved.std(),
        )
        rows.append(row)
    return rows


def compute_cloaked_fraction(counts: ScenarioCounts, class_name: str) -> PooledMetric:
    """Return the maximum cloaked fraction of the class, averaged over the images in which it was attacked."""
    class_index = counts.classes.index(class_name)
    max_fractions, is_attacked = np.zeros((2, len(counts.image_indices)))
    for image_index in range(len(counts.image_indices)):
        candidates = [reference.candidate for reference in counts.list_candidates(image_index)]
        fractions = [entry.cloaked for entry in candidates if entry.target == class_index and entry.cloaked is not None]
        max_fractions[image_index], is_attacked[image_index] = max(fractions, default=0), bool(fractions)
    return PooledMetric.from_ratio(max_fractions, is_attacked, worst_possible=1.0)


def compute_worst_case(counts: ScenarioCounts, settings: ObjectSettings) -> WorstCase:
    selected, class_counts = counts.select_miou_worst_case(), counts.compute_class_worst_counts()
    pooled_counts = np.array([reference.counts for reference in selected])
    worst_case = WorstCase(
        robust_miou=compute_miou(pooled_counts.sum(axis=0), counts.always_included),
        iou=_compute_class_ratios(class_counts.sum(axis=0), counts.classes, counts.always_included),
        wins=_count_selections(selected),
        class_wins={},
        turned_into={},
        picks=[_build_selection(counts, reference) for reference in selected],
        pooled_counts=pooled_counts.tolist(),
        class_counts=class_counts.tolist(),
    )
    for class_index in counts.reported_classes:
        name, selected = counts.classes[class_index], counts.select_class_worst_case(class_index)
        worst_case.class_wins[name] = _count_selections(selected)
        worst_case.class_picks[name] = [_build_class_selection(counts, entry, class_index) for entry in selected]
        worst_case.turned_into[name], worst_case.taken_from[name] = _compute_transitions(counts, selected, class_index)
        worst_case.objects[name] = _compute_object_metrics(counts, class_index, settings)
    return worst_case


def compute_slice_result(counts: ScenarioCounts, settings: ObjectSettings) -> SliceResult:
    clean_counts = counts.clean.sum(axis=0)
    return SliceResult(
        **dict(compute_worst_case(counts, settings)),
        images=len(counts.image_indices),
        members=counts.image_indices,
        clean_miou=compute_miou(clean_counts),
        clean_iou=_compute_class_ratios(clean_counts, counts.classes),
    )


def _build_selection(counts: ScenarioCounts, reference: CandidateReference) -> Selection:
    clean_counts = counts.clean[reference.image_index]
    is_in_clean_mean = clean_counts[:, 1] > 0
    return Selection(
        attack=reference.round.entry.attack,
        round=reference.round.index,
        candidate=reference.index,
        clean_miou=_convert_nan_to_none(compute_miou(clean_counts)),
        robust_miou=_convert_nan_to_none(compute_miou(reference.counts, is_in_clean_mean)),
        sparsity=reference.candidate.sparsity,
    )


def _build_class_selection(counts: ScenarioCounts, reference: CandidateReference, class_index: int) -> ClassSelection:
    return ClassSelection(
        **dict(_build_selection(counts, reference)),
        clean_iou=_convert_nan_to_none(compute_iou(counts.clean[reference.image_index, class_index])),
        robust_iou=_convert_nan_to_none(compute_iou(reference.counts[class_index])),
    )


def _count_selections(selected: Sequence[CandidateReference]) -> dict[str, int]:
    """Count the images for which each attack is selected, the most frequent attack first."""
    return dict(Counter(key for reference in selected if (key := reference.round.entry.attack)).most_common())


def _compute_transitions(
    counts: ScenarioCounts, selected: Sequence[CandidateReference], class_index: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the new labels of the class's lost true positives, and the ground truth of its new false positives."""
    rows = np.concatenate([reference.transitions for reference in selected])
    false_negatives = rows[(rows[:, GROUND_TRUTH] == class_index) & (rows[:, WAS_CORRECT] == 1)]
    false_positives = rows[(rows[:, NEW_LABEL] == class_index) & (rows[:, GROUND_TRUTH] != class_index)]
    annotated_area = sum(result.annotated[class_index] for result in counts.rounds[0].results)

    def compute_fractions(transitions: np.ndarray, column: int) -> dict[str, float]:
        areas = np.bincount(transitions[:, column], transitions[:, PIXEL_COUNT])
        order = np.argsort(-areas, kind="stable")
        return {
            counts.classes[index]: areas[index] / annotated_area for index in order if areas[index] and annotated_area
        }

    return compute_fractions(false_negatives, NEW_LABEL), compute_fractions(false_positives, GROUND_TRUTH)


def _compute_object_metrics(counts: ScenarioCounts, class_index: int, settings: ObjectSettings) -> ObjectMetrics:
    all_detected: list[DetectedObject] = []
    by_size = {bucket: SizeBucket(found=0, lost=0) for bucket in SIZE_BUCKETS}
    counts_by_image = []
    rows = range(len(counts.image_indices))
    detected_by_image = max(
        (
            [_list_detected_objects(option, row, class_index, settings) for row in rows]
            for option in counts.list_alternatives()
        ),
        key=lambda by_image: sum(entry.hidden_by is not None for entries in by_image for entry in entries),
    )
    for clean, detected in zip(counts.rounds[0].results, detected_by_image, strict=True):
        for entry in detected:
            bucket = [name for name, minimum in SIZE_BUCKETS.items() if entry.area >= minimum * sum(clean.areas)][-1]
            by_size[bucket].found += 1
            by_size[bucket].lost += entry.hidden_by is not None
        annotated_count = sum(entry.class_index == class_index for entry in clean.objects)
        counts_by_image.append((annotated_count, len(detected), sum(entry.hidden_by is not None for entry in detected)))
        all_detected += detected
    annotated_count, detected_count, missed_count = map(sum, zip(*counts_by_image, strict=True))
    selected = _select_false_positive_worst_case(counts, class_index)
    return ObjectMetrics(
        annotated=annotated_count,
        found=detected_count,
        lost=missed_count,
        pixels_to_hide=[entry.pixels_to_hide for entry in all_detected],
        by_size=by_size,
        phantoms=sum(reference.candidate.phantoms.get(class_index, 0) for reference in selected),
        clean_false_positives=sum(clean.false_positives.get(class_index, 0) for clean in counts.rounds[0].results),
        false_positive_attacks=_count_selections(selected),
        each=all_detected,
        counts=counts_by_image,
        tracks=compute_track_metrics(counts, class_index, settings),
    )


def compute_track_metrics(
    counts: ScenarioCounts, class_index: int, settings: ObjectSettings, search_keys: Collection[str] = ()
) -> TrackMetrics | None:
    """Return None without consecutive frames. An object that none of `search_keys` tried counts as missed."""
    if (predecessors := counts.predecessors.get(class_index)) is None:
        return None
    return max(
        (
            _track_objects(option, predecessors, class_index, settings, search_keys)
            for option in counts.list_alternatives()
        ),
        key=lambda tracks: len(tracks.robust.images),
    )


def _track_objects(
    counts: ScenarioCounts,
    predecessors: Predecessors,
    class_index: int,
    settings: ObjectSettings,
    search_keys: Collection[str],
) -> TrackMetrics:
    rows = {image_index: row for row, image_index in enumerate(counts.image_indices)}
    detected = [set(_get_detected_indices(clean, class_index, settings)) for clean in counts.rounds[0].results]
    untried = [_get_untried_indices(counts, search_keys, row, class_index, settings) for row in rows.values()]
    observations = {observation for observation in predecessors if observation.image_index in rows}
    undetected, assumed_missed = set(), set()
    hiding: dict[Observation, CandidateReference] = {}
    for observation in observations:
        row, object_index = rows[observation.image_index], observation.object_index
        if object_index not in detected[row]:
            undetected.add(observation)
        elif references := _list_hiding_candidates(counts, row, object_index, settings):
            hiding[observation] = min(references, key=lambda reference: reference.candidate.pixels)
        elif object_index in untried[row]:
            assumed_missed.add(observation)

    def describe_longest_run(members: Collection[Observation]) -> MissedRun:
        run = find_longest_run(predecessors, members)
        return MissedRun(
            images=[observation.image_index for observation in run],
            boxes=[observation.box for observation in run],
            attacks=_count_selections([hiding[observation] for observation in run if observation in hiding]),
        )

    return TrackMetrics(
        count=sum(observations.isdisjoint(predecessors[observation]) for observation in observations),
        max_frames=len(find_longest_run(predecessors, observations)),
        clean=describe_longest_run(undetected),
        robust=describe_longest_run({*undetected, *hiding, *assumed_missed}),
    )


def compute_false_positive_rate(counts: ScenarioCounts, class_name: str) -> PooledMetric:
    """Return the mean over images of the clean false positives plus the most that one candidate adds."""
    class_index = counts.classes.index(class_name)
    selected = _select_false_positive_worst_case(counts, class_index)
    clean_counts = np.array([clean.false_positives.get(class_index, 0) for clean in counts.rounds[0].results])
    added_counts = np.array([reference.candidate.phantoms.get(class_index, 0) for reference in selected])
    return PooledMetric.from_ratio(clean_counts + added_counts, np.ones_like(added_counts), worst_possible=math.inf)


def _select_false_positive_worst_case(counts: ScenarioCounts, class_index: int) -> list[CandidateReference]:
    """Select each image's candidate that adds the most false positives, or the clean image if none adds any."""

    def count_added(reference: CandidateReference) -> int:
        return reference.candidate.phantoms.get(class_index, 0)

    selections = (
        [
            max([CandidateReference(counts.rounds[0], row, 0), *option.list_candidates(row)], key=count_added)
            for row in range(len(counts.image_indices))
        ]
        for option in counts.list_alternatives()
    )
    return max(selections, key=lambda selected: sum(map(count_added, selected)))


def _list_detected_objects(
    counts: ScenarioCounts, image_index: int, class_index: int, settings: ObjectSettings
) -> list[DetectedObject]:
    clean, detected = counts.rounds[0].results[image_index], []
    for object_index in _get_detected_indices(clean, class_index, settings):
        hiding = _list_hiding_candidates(counts, image_index, object_index, settings)
        sparsest = min(hiding, key=lambda reference: reference.candidate.pixels, default=None)
        entry = DetectedObject(
            image=counts.image_indices[image_index],
            box=clean.objects[object_index].box,
            area=clean.objects[object_index].area,
            pixels_to_hide=sparsest.candidate.pixels if sparsest else None,
            hidden_by=_build_selection(counts, sparsest) if sparsest else None,
        )
        detected.append(entry)
    return detected


def count_untried_objects(
    counts: ScenarioCounts, attack_keys: Collection[str], class_index: int, settings: ObjectSettings
) -> np.ndarray:
    """Count, by image, the class's detected objects that none of `attack_keys` tried and that no candidate hides."""
    untried_counts = np.zeros(len(counts.image_indices), int)
    for image_index in range(len(untried_counts)):
        for object_index in _get_untried_indices(counts, attack_keys, image_index, class_index, settings):
            untried_counts[image_index] += not _list_hiding_candidates(counts, image_index, object_index, settings)
    return untried_counts


def estimate_required_queries(
    counts: ScenarioCounts, attack_keys: Collection[str], class_index: int, settings: ObjectSettings, queries: int
) -> int:
    """Scale `queries` by the ratio of detected to tried objects, in the image where that is largest."""
    ratios = []
    for image_index, clean in enumerate(counts.rounds[0].results):
        untried_count = len(_get_untried_indices(counts, attack_keys, image_index, class_index, settings))
        tried_count = len(_get_detected_indices(clean, class_index, settings)) - untried_count
        ratios.append(1 + untried_count / max(tried_count, 1))
    return math.ceil(queries * max(ratios))


def _get_untried_indices(
    counts: ScenarioCounts, attack_keys: Collection[str], image_index: int, class_index: int, settings: ObjectSettings
) -> set[int]:
    final_rounds = [round_ for round_ in counts.rounds if round_.entry.last and round_.entry.attack in attack_keys]
    results = [round_.results[image_index] for round_ in final_rounds]
    detected = _get_detected_indices(counts.rounds[0].results[image_index], class_index, settings)
    return set(detected).intersection(*(result.untried_objects for result in results)) if results else set()


def _get_detected_indices(clean: ImageResult, class_index: int, settings: ObjectSettings) -> list[int]:
    """Return the indices of the class's objects that the model detects in the clean image."""
    true_positives = clean.candidates[0].right
    return [
        index
        for index, entry in enumerate(clean.objects)
        if entry.class_index == class_index
        and true_positives[index] >= compute_min_pixel_count(settings.found, entry.area)
    ]


def _list_hiding_candidates(
    counts: ScenarioCounts, image_index: int, object_index: int, settings: ObjectSettings
) -> list[CandidateReference]:
    """Return the candidates in which the model misses the object."""
    area = counts.rounds[0].results[image_index].objects[object_index].area
    min_pixel_count = compute_min_pixel_count(settings.lost, area)
    references = counts.list_candidates(image_index)
    return [reference for reference in references if reference.candidate.right[object_index] < min_pixel_count]
