"""A report's metrics as one pandas table in long format."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from segguard.metrics.iou import compute_iou
from segguard.results.report import AttackResult, Report, WorstCase

WORST_CASE = "(worst case)"  # in the column `attack`
COLUMNS = (
    *("scenario", "attack", "image", "sequence", "class", "clean_iou", "robust_iou"),
    *("clean_intersection", "clean_union", "robust_intersection", "robust_union", "sparsity", "queries"),
    *("pooled_clean_iou", "pooled_robust_iou", "pooled_clean_miou", "pooled_robust_miou"),
)


def build_dataframe(report: Report) -> pd.DataFrame:
    tables = list(_build_attack_tables(report))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=list(COLUMNS))


def _build_attack_tables(report: Report) -> Iterator[pd.DataFrame]:
    for scenario_name, scenario in report.scenarios.items():
        for key, attack in scenario.attacks.items():
            if attack.images:  # older reports lack them
                counts = [[image.counts.get(name, (0, 0)) for name in attack.iou] for image in attack.images]
                table = _build_table(report, scenario_name, key, attack, np.array(counts))
                table["sparsity"] = _repeat_by_class([image.sparsity for image in attack.images], attack)
                table["queries"] = _repeat_by_class([float(image.queries) for image in attack.images], attack)
                yield table
        if scenario.attacks:
            worst_case = scenario.worst_case
            yield _build_table(report, scenario_name, WORST_CASE, worst_case, np.array(worst_case.class_counts))


def _build_table(
    report: Report, scenario_name: str, attack_key: str, result: AttackResult | WorstCase, counts: np.ndarray
) -> pd.DataFrame:
    """Return the rows of one attack. `counts` has the shape image × class × (intersection, union)."""
    scenario = report.scenarios[scenario_name]
    clean, indices = report.get_clean_metrics(scenario), scenario.image_indices
    images, image_count = [report.images[index] for index in indices], len(indices)
    columns = {
        "scenario": scenario_name,
        "attack": attack_key,
        "image": _repeat_by_class([image.name for image in images], result),
        "sequence": _repeat_by_class([image.sequence for image in images], result),
        "class": list(result.iou) * image_count,
        **(_list_iou_columns("clean", np.array(report.clean_counts)[indices]) if report.clean_counts else {}),
        **_list_iou_columns("robust", counts),
        "pooled_clean_iou": np.array(list(clean.iou.values()) * image_count, float),
        "pooled_robust_iou": np.array(list(result.iou.values()) * image_count, float),
        "pooled_clean_miou": clean.miou,
        "pooled_robust_miou": result.robust_miou,
    }
    return pd.DataFrame(columns).reindex(columns=list(COLUMNS))


def _list_iou_columns(prefix: str, counts: np.ndarray) -> dict[str, np.ndarray]:
    pairs = counts.reshape(-1, 2)
    return {f"{prefix}_iou": compute_iou(pairs), f"{prefix}_intersection": pairs[:, 0], f"{prefix}_union": pairs[:, 1]}


def _repeat_by_class(values_by_image: Sequence[Any], result: AttackResult | WorstCase) -> list[Any]:
    return [value for value in values_by_image for _ in result.iou]
