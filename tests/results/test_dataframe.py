"""`Report.to_dataframe`."""

import numpy as np
import pytest
from PIL import Image

import segguard
from segguard import Report
from tests.support import paths, toys


def test_rows_contain_the_unrounded_iou_of_each_attacked_image(data, check):
    check(toys.VulnerableModel(), toys.make_policy(data, ["noise", "weave"], queries=6))
    report = Report.load("out")
    table = report.to_dataframe().set_index(["scenario", "attack", "image", "class"]).sort_index()
    assert table.index.is_unique and len(table) == 3 * len(report.images) * len(toys.CLASSES)

    scenario = report.scenarios["s"]
    for key, result in {**scenario.attacks, "(worst case)": scenario.worst_case}.items():
        sums = table.loc["s", key].groupby("class")[["robust_intersection", "robust_union"]].sum()
        assert (sums.robust_intersection / sums.robust_union).to_dict() == pytest.approx(result.iou, abs=1e-12)
        assert set(table.loc["s", key].pooled_robust_miou) == {result.robust_miou}

    segguard.replay("out", model=toys.VulnerableModel(), save_images="png")
    clean, attacked, labels = (
        np.array(Image.open(path)) for path in (data / "images/1.png", "png/s/weave/1.png", data / "labels/1.png")
    )
    row = table.loc["s", "weave", "1.png", "person"]
    assert row.sparsity == pytest.approx((clean != attacked).any(axis=-1).mean()) and row.queries == 6
    assert row.clean_intersection <= (labels == 2).sum() <= row.robust_union and row.robust_iou < row.clean_iou


def test_report_without_per_image_results_has_only_worst_case_rows():
    report = Report.load(paths.STORED / "check")
    assert set(report.to_dataframe().attack) == {"(worst case)"}
    report.scenarios = {}
    assert report.to_dataframe().empty and "robust_iou" in report.to_dataframe()
