"""Universal perturbations: the fit on models whose optimum is known, the split, and the stored pattern."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import segguard
from segguard import InputError, Report
from segguard.data.sampling import select_train_indices
from segguard.policy import load_policy
from segguard.results.store import read_pattern
from segguard.utils.pixel_format import PixelFormat
from tests.gate.test_video import KEY, make_video_policy, write_clip
from tests.integration.test_pixel_formats import LastChannelModel, write_samples
from tests.support import toys

SIZE, IMAGE_COUNT = (40, 48), 8
BUDGETS = {"linf": {"epsilon": 8}, "sparse": {"pixels": 16}, "patch": {"patch": 0.009}}
KEY_REGIONS = {"linf": np.s_[:, :], "sparse": np.s_[0, 8:24], "patch": np.s_[:4, 20:24]}  # no person reaches row 3


def create_key(threat):
    """Return ±1 weights in the threat's region. Horizontal neighbors cancel, so a clean scene has no effect."""
    signs = np.random.default_rng(0).choice([-1, 1], (SIZE[0], SIZE[1] // 2, 3)).repeat(2, axis=1)
    signs[:, ::2] *= -1
    key = np.zeros_like(signs)
    key[KEY_REGIONS[threat]] = signs[KEY_REGIONS[threat]]
    return key


class KeyedModel(toys.RobustModel):
    """The planted weakness: the person logit falls with the correlation between the image and one fixed key."""

    def __init__(self, threat="linf", max_drop=3.0):
        super().__init__()
        key = torch.tensor(create_key(threat)).permute(2, 0, 1).float()
        max_correlation = key.abs().sum() * (8 / 255 if threat == "linf" else 0.5)
        self.register_buffer("weights", key * max_drop / max_correlation)

    def forward(self, images):
        logits = self.colour(images)
        drops = (images * self.weights).sum((1, 2, 3), keepdim=True)
        return torch.cat([logits[:, :2], logits[:, 2:] - drops], dim=1)


class InvalidGradientModel(toys.VulnerableModel):
    def forward(self, images):
        logits = super().forward(images)
        if logits.requires_grad:
            logits.register_hook(torch.neg)
        return logits


class MaskedGradientModel(toys.RobustModel):
    """Its gradient is zero on an image with a saturated value, and valid on a clean one."""

    def forward(self, images):
        logits = self.colour(images)
        return torch.where((images == 1).any((1, 2, 3), keepdim=True), logits.detach(), logits)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return toys.write_scenes(tmp_path_factory.mktemp("scenes"), [SIZE] * IMAGE_COUNT)


def build_policy(root, threat="linf", queries=30, budget=(), data=(), **fields):
    scenario = {"budget": BUDGETS[threat] | {"queries": queries, "universal": True} | dict(budget), **fields}
    policy = toys.make_policy(root, scenarios={"s": scenario}, report_only="thresholds" not in fields)
    return policy | {"critical_classes": ["person"], "data": policy["data"] | dict(data)}


def load_pattern(report, output="out"):
    return read_pattern(Path(output, report.scenarios["s"].perturbation_file))


@pytest.mark.parametrize("threat", BUDGETS)
def test_fit_recovers_planted_key_and_replays(threat, scenes, check):
    thresholds = {"classes": {"person": {"min_robust_iou": 0.2, "max_objects_lost": 0.5}}}
    model, key = KeyedModel(threat), create_key(threat)
    report = check(model, build_policy(scenes, threat, thresholds=thresholds))
    scenario, pattern = report.scenarios["s"], load_pattern(report)
    assert len(report.breaches) == 2 and scenario.worst_case.iou["person"] == 0
    assert scenario.attacks["noise"].iou["person"] > 0.5
    assert np.mean(((pattern.values > 0) == (key > 0))[key != 0]) > 0.95
    assert pattern.mask is None or np.array_equal(pattern.mask, key.any(axis=2))

    assert segguard.replay("out", model=model, save_worst="worst", save_images="images", device="cpu") == 0
    scored_names = sorted(path.name for path in Path("worst/s").iterdir())
    assert sorted([*scored_names, *scenario.train_images]) == [image.name for image in report.images]
    assert sorted(report.to_dataframe()["image"].unique()) == scored_names
    for name in scored_names:
        clean, attacked = (np.array(Image.open(root / name), int) for root in (scenes / "images", Path("worst/s")))
        if pattern.mask is None:
            assert np.array_equal(attacked, (clean + pattern.values).clip(0, 255))
        else:
            assert np.array_equal(attacked, np.where(pattern.mask[..., None], pattern.values, clean))
    assert Path("out/report.html").read_text().count('alt="The universal perturbation"') == 1


def test_model_without_weakness_passes_on_scored_images_alone(scenes, check):
    report = check(toys.RobustModel(), build_policy(scenes, thresholds={"min_robust_miou": 0.5, "max_miou_drop": 0.01}))
    scenario = report.scenarios["s"]
    counts = np.array(report.clean_counts)[scenario.scored_images].sum(axis=0)
    assert report.passed and len(scenario.scored_images) == len(scenario.train_images) == IMAGE_COUNT // 2
    assert scenario.clean.miou == pytest.approx(np.mean(counts[:, 0] / counts[:, 1]))
    assert scenario.worst_case.robust_miou == scenario.clean.miou != report.clean.miou


def test_scored_images_do_not_affect_fit(scenes, check):
    first = check(KeyedModel(), build_policy(shutil.copytree(scenes, Path("copy"))))
    expected = load_pattern(first).sha256
    for index in first.scenarios["s"].scored_images:
        for directory, pixels in zip(("images", "labels"), toys.generate_scene(100 + index), strict=True):
            Image.fromarray(pixels).save(Path("copy", directory, first.images[index].name))
    assert load_pattern(check(KeyedModel(), build_policy("copy"))).sha256 == expected


def test_each_scored_image_costs_one_query_after_fit(scenes, check):
    image_counts = []
    for queries in (10, 25):
        toys.CountingModel.image_count = 0
        report = check(toys.CountingModel(), build_policy(scenes, queries=queries, attacks=["auto"]))
        image_counts.append(toys.CountingModel.image_count)
        assert report.run.total_queries == queries + IMAGE_COUNT // 2
    assert image_counts[1] - image_counts[0] == 15


def test_patch_stays_behind_critical_classes(scenes, check):
    model = toys.RobustModel()
    report = check(model, build_policy(scenes, "patch", 10, budget={"patch": 0.5}))
    assert all(
        counts[2][0] == report.clean_counts[index][2][0]
        for index, counts in zip(
            report.scenarios["s"].scored_images, report.scenarios["s"].worst_case.pooled_counts, strict=True
        )
    )
    assert load_pattern(report).mask.sum() == 900 and segguard.replay("out", model=model, device="cpu") == 0


@given(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=200))
def test_split_never_divides_sequence(sequences):
    train_indices = select_train_indices(sequences)
    scored = {sequence for index, sequence in enumerate(sequences) if index not in train_indices}
    assert scored and scored.isdisjoint(sequences[index] for index in train_indices)
    assert bool(train_indices) == (len(set(sequences)) > 1)


def test_resume_reuses_pattern_and_refits_damaged_one(scenes, check):
    policy = build_policy(scenes)
    report = check(KeyedModel(), policy)
    path = Path("out", report.scenarios["s"].perturbation_file)
    modification_time = path.stat().st_mtime_ns
    assert toys.extract_metrics(check(KeyedModel(), policy, resume=True)) == toys.extract_metrics(report)
    assert path.stat().st_mtime_ns == modification_time
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        segguard.replay("out", model=KeyedModel(), device="cpu")
    assert toys.extract_metrics(check(KeyedModel(), policy, resume=True)) == toys.extract_metrics(report)


@pytest.mark.parametrize("threat", BUDGETS)
def test_pattern_transfers_to_model_without_gradients(threat, scenes, check):
    model = KeyedModel(threat)
    source = check(model, build_policy(scenes, threat))
    policy = build_policy(scenes, threat, attacks=["noise"], access="labels")
    worst_case = check(model, policy, transfer_from="out").scenarios["s"].worst_case
    assert worst_case.wins == {"transfer": IMAGE_COUNT // 2}
    assert worst_case.robust_miou == source.scenarios["s"].worst_case.robust_miou
    smaller = {key: type(value)(value / 2) for key, value in BUDGETS[threat].items()}
    policy = build_policy(scenes, threat, budget=smaller, attacks=["noise"])
    assert check(model, policy, transfer_from="out").scenarios["s"].attacks["transfer"].sparsity > 0


def test_transfer_rejects_per_image_source_and_overlapping_split(scenes, check):
    check(KeyedModel(), build_policy(scenes, budget={"universal": False}, queries=3), output="per-image")
    with pytest.raises(InputError, match="nothing to transfer"):
        check(KeyedModel(), build_policy(scenes), transfer_from="per-image")
    source = check(KeyedModel(), build_policy(scenes, queries=3), output="source")
    subset = shutil.copytree(scenes, Path("subset"))
    for path in list(subset.glob("*/*.png")):
        if path.name not in source.scenarios["s"].train_images:
            path.unlink()
    with pytest.raises(InputError, match="was fitted on"):
        check(KeyedModel(), build_policy(subset), transfer_from="source")
    with pytest.raises(InputError, match="was fitted on"):  # the source has no sequences
        check(KeyedModel(), build_policy(subset, data={"sequence_pattern": r"(\d+)"}), transfer_from="source")


@pytest.mark.parametrize("is_paired", [False, True])
def test_regression_from_baseline(is_paired, scenes, check):
    thresholds = {"max_regression": 0.05, "classes": {"person": {"max_objects_regression": 0.1}}}
    policy, baseline_model = build_policy(scenes, queries=10, thresholds=thresholds), KeyedModel(max_drop=0.1)
    if not is_paired:
        policy["scenarios"]["s"]["thresholds"]["min_clean_miou"] = 0.5
        check(baseline_model, policy, output="baseline", first_baseline=True)
    baseline = baseline_model if is_paired else "baseline"
    assert check(KeyedModel(max_drop=0.1), policy, baseline=baseline).passed
    report = check(KeyedModel(max_drop=6), policy, baseline=baseline)
    assert report.baseline.paired == is_paired and len(report.breaches) == 2
    assert segguard.replay("out", model=KeyedModel(max_drop=6), device="cpu") == 0


def test_two_workers_give_same_metrics(scenes, arguments, command):
    policy = build_policy(scenes, "sparse", 10)
    metrics = []
    for workers in (1, 2):
        code, output = command(*arguments(data=policy["data"], scenarios=policy["scenarios"]), "--devices", workers)
        assert code == 0, output
        metrics.append(toys.extract_metrics(Report.load("out")))
    assert metrics[0] == metrics[1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"access": "labels"}, "fitted with gradients"),
        ({"attacks": ["cloak"]}, "no universal form"),
        ({"threat": "sparse", "budget": {"class_sparsity": 0.1}}, "no class cap"),
        ({"threat": "sparse", "budget": {"pixels": 0}}, "budget is zero"),
        ({"thresholds": {"classes": {"person": {"max_false_positives_per_image": 1}}}}, "no universal form"),
        ({"data": {"sample": 2}}, "too few"),
        ({"data": {"sequence_pattern": "(png)"}}, "1 sequence"),
    ],
)
def test_unsupported_scenario_is_rejected(fields, cause, scenes, check):
    with pytest.raises(InputError, match=cause):
        check(toys.RobustModel(), build_policy(scenes, **fields))


def test_mixed_image_sizes_are_rejected(check):
    root = toys.write_scenes(Path("mixed"), [SIZE] * 5 + [(48, 48)])
    with pytest.raises(InputError, match="differ in size"):
        check(toys.RobustModel(), build_policy(root))


def test_sparse_budget_with_input_filter_is_rejected(scenes, check):
    policy = build_policy(scenes, "sparse") | {"model": toys.MODEL | {"input_filter": "defective_pixel_correction"}}
    with pytest.raises(InputError, match="does not adapt"):
        check(toys.RobustModel(), policy)


def test_model_without_gradients_never_passes(scenes, check):
    policy = build_policy(scenes, thresholds={"min_robust_miou": 0.1})
    with pytest.raises(segguard.RunError, match="no valid gradient"):
        check(InvalidGradientModel(), policy)


@pytest.mark.parametrize("part", ["scored", "training"])
def test_class_rule_needs_class_in_both_parts(part, scenes, check):
    root = shutil.copytree(scenes, Path("copy"))
    train_indices = select_train_indices([f"{index}.png" for index in range(IMAGE_COUNT)])
    for index in range(IMAGE_COUNT):
        if (index in train_indices) == (part == "training"):
            path = root / "labels" / f"{index}.png"
            Image.fromarray(np.minimum(Image.open(path), 1)).save(path)
    with pytest.raises(InputError, match=f"no {part} image"):
        check(toys.RobustModel(), build_policy(root, thresholds={"classes": {"person": {"min_robust_iou": 0.1}}}))


def test_zero_gradient_during_fit_never_passes(scenes, check):
    """Each training image gets one query, so the zeros count over the whole fit."""
    with pytest.raises(segguard.RunError, match="zero or NaN"):
        check(MaskedGradientModel(), build_policy(scenes, "sparse", queries=IMAGE_COUNT // 2))


def test_saturated_softmax_is_no_zero_gradient(scenes, check):
    policy = build_policy(scenes, queries=10, thresholds={"classes": {"person": {"min_robust_object_recall": 0.5}}})
    assert [rule.value for _, rule in check(KeyedModel(max_drop=1000), policy).breaches] == [0]


@pytest.mark.parametrize("pixel_format", [PixelFormat(1, 12), PixelFormat(6, 16)], ids=str)
def test_fit_in_other_pixel_formats(pixel_format, check):
    write_samples("bands", pixel_format, seeds=range(16))
    budgets = {"linf": {"epsilon": 30}, "sparse": {"pixels": 24}, "patch": {"patch": 0.03}}
    scenarios = {name: {"budget": budget | {"queries": 20, "universal": True}} for name, budget in budgets.items()}
    policy = toys.make_policy("bands", scenarios=scenarios, critical_classes=["person"])
    policy["data"]["bit_depth"], model = pixel_format.bit_depth, LastChannelModel(pixel_format.channel_count)
    report = check(model, policy)
    for name, scenario in report.scenarios.items():
        assert scenario.attacks["auto"].robust_miou < scenario.attacks["noise"].robust_miou, name
    linf = report.scenarios["linf"]
    assert linf.worst_case.robust_miou < 0.36  # the optimum is 1/3, where sky and road are swapped
    assert read_pattern(Path("out", linf.perturbation_file)).values.max() == pixel_format.compute_max_change(30)
    assert segguard.replay("out", model=model, device="cpu") == 0
    write_samples("bands", PixelFormat(pixel_format.channel_count, 8), seeds=range(16))
    policy["data"]["bit_depth"] = 8
    with pytest.raises(InputError, match=f"attacked {pixel_format} images"):
        check(model, policy, transfer_from="out")


@pytest.mark.parametrize(("threat", "scale"), [("linf", 2), ("sparse", 2), ("sparse", 4), ("patch", 2)])
def test_fit_recovers_planted_key_behind_downsampling(threat, scale, scenes, check):
    root = shutil.copytree(scenes, Path("large"))
    for path in root.glob("*/*.png"):
        Image.fromarray(np.repeat(np.repeat(Image.open(path), scale, 0), scale, 1)).save(path)
    budget = {"pixels": 4 * 16} if threat == "sparse" else {}  # bilinear downsampling reads 2×2 pixels
    policy = build_policy(root, threat, budget=budget) | {"model": toys.MODEL | {"size": SIZE}}
    attacks = check(KeyedModel(threat), policy).scenarios["s"].attacks
    assert attacks["auto"].iou["person"] < 0.05 and attacks["noise"].iou["person"] > 0.5


def test_consecutive_missed_frames_cover_scored_sequence_alone(check):
    for sequence in "ab":
        write_clip(Path("video"), sequence, range(6), level=190)  # 6 levels above the decision boundary
    policy = make_video_policy(Path("video"), {KEY: 5}, {"epsilon": 8, "queries": 12, "universal": True})
    report = check(toys.RobustModel(), policy)
    scenario = report.scenarios["s"]
    tracks = scenario.worst_case.objects["person"].tracks
    assert [(rule.kind, rule.value) for _, rule in report.breaches] == [(KEY, 6)]
    assert (tracks.count, tracks.clean.frames, tracks.robust.images) == (1, 0, scenario.scored_images)
    policy["scenarios"]["s"]["budget"]["epsilon"] = 4
    assert check(toys.RobustModel(), policy).passed
    for number in range(3):  # only the training sequence is then long enough
        Path("video/labels", name := report.images[scenario.scored_images[number]].name).unlink()
        Path("video/images", name).unlink()
    with pytest.raises(InputError, match="longest track has 3"):
        check(toys.RobustModel(), policy)


def test_fail_fast_run_stops_at_breach_and_resumes(scenes, check):
    policy = build_policy(scenes, queries=10, thresholds={"classes": {"person": {"min_robust_iou": 0.2}}})
    expected = check(KeyedModel(max_drop=6), policy, output="complete")
    report = check(KeyedModel(max_drop=6), policy, fail_fast=True)
    assert report.breaches and not report.is_complete and report.run.total_queries < expected.run.total_queries
    assert segguard.replay("out", model=KeyedModel(max_drop=6), device="cpu") == 0
    assert toys.extract_metrics(check(KeyedModel(max_drop=6), policy, resume=True)) == toys.extract_metrics(expected)


def test_function_is_scored_on_transferred_fit(scenes, check):
    model = KeyedModel()

    def predict_labels(image):
        return model(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0].argmax(0).numpy()

    policy = build_policy(scenes, thresholds={"min_robust_miou": 0.7})
    check(model, policy, output="source")
    policy["model"] = {"classes": toys.CLASSES}
    with pytest.raises(InputError, match=r"needs gradients.*--transfer-from"):
        check(predict_labels, policy)
    policy["scenarios"]["s"]["attacks"] = ["noise"]
    assert [rule.attack for _, rule in check(predict_labels, policy, transfer_from="source").breaches] == ["transfer"]


def test_calibrated_policy_passes(scenes, arguments, command):
    policy = build_policy(scenes, "sparse", queries=6)
    check_arguments = arguments(data=policy["data"], scenarios=policy["scenarios"], critical_classes=["person"])
    code, output = command("calibrate", "--model", "toy.pt", "--policy", "policy.yaml")
    assert code == 0, output
    scenario = load_policy("calibrated.yaml").scenarios["s"]
    assert scenario.budget.universal and scenario.thresholds.classes["person"].min_robust_iou > 0.1
    assert command(*check_arguments, "--policy", "calibrated.yaml")[0] == 0


def test_compare_scores_each_model_on_both_patterns(scenes, command):
    Path("policy.yaml").write_text(yaml.safe_dump(build_policy(scenes, queries=10)))
    for name, model in {"keyed": KeyedModel(max_drop=6), "robust": toys.RobustModel()}.items():
        torch.export.save(torch.export.export(model.eval(), (torch.rand(1, 3, *SIZE),)), f"{name}.pt2")
    options = ["--policy=policy.yaml", "--output=out", "--device=cpu", "--no-mlflow"]
    code, output = command("compare", "--model=keyed.pt2", "--model=robust.pt2", *options)
    assert code == 0, output
    keyed, robust = (Report.load(f"out/{name}").scenarios["s"] for name in ("keyed", "robust"))
    assert "transfer" in keyed.attacks and "transfer" in robust.attacks
    rows = {(row["class_name"], row["figure"]): row for row in json.loads(Path("out/compare.json").read_text())["rows"]}
    difference = rows[None, "robust mIoU"]["differences"]["robust"]["value"]
    assert (
        difference == pytest.approx(robust.worst_case.robust_miou - keyed.worst_case.robust_miou) and difference > 0.1
    )
