"""Counts the false alarms of regression rules on equivalent models, and the harmful edits that they catch.

    python benchmarks/regression.py CHECKPOINT CAMVID [--sparsity X] [--queries N] [--only NAME ...]

CHECKPOINT is an mmseg model for CamVid. Its own check is the baseline. Each variant is then checked under another seed,
at a tolerance of 0.01 IoU and of one object. A row also gives the one-sided verdict, from each model's own attacks.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import segguard
from segguard.results.report import Report

Weights = dict[str, Tensor]
Edit = Callable[[Weights], None]

IOU_TOLERANCE = 0.01
OBJECT_TOLERANCE = 1
WEIGHT_NOISE = 1e-4  # the standard deviation, relative to each weight
SCENARIO, GATED_CLASS = "sparse", "pedestrian"
HEAD_BIAS, HEAD_WEIGHT = "decode_head.conv_seg.bias", "decode_head.conv_seg.weight"


def round_to_half(weights: Weights) -> None:
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            weights[name] = tensor.half().float()


def add_noise(deviation: float, weights: Weights) -> None:
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            weights[name] = tensor * (1 + deviation * torch.randn_like(tensor))


def shift_bias(class_index: int, offset: float, weights: Weights) -> None:
    weights[HEAD_BIAS][class_index] += offset


def scale_class_weights(class_index: int, factor: float, weights: Weights) -> None:
    weights[HEAD_WEIGHT][class_index] *= factor


def list_equivalent_edits() -> Iterator[tuple[str, Edit]]:
    yield from ((f"seed-{index}", lambda _: None) for index in range(10))
    yield from ((f"fp16-{index}", round_to_half) for index in range(15))
    yield from ((f"noise-{index}", partial(add_noise, WEIGHT_NOISE)) for index in range(15))


def list_harmful_edits(class_index: int) -> Iterator[tuple[str, Edit]]:
    """Each makes the model less ready to predict the gated class."""
    for step in range(10):
        offset, factor = 0.5 + 0.1 * step, 0.8 - 0.03 * step
        yield f"bias-{offset:.1f}", partial(shift_bias, class_index, -offset)
        yield f"scale-{factor:.2f}", partial(scale_class_weights, class_index, factor)


def build_policy(arguments: argparse.Namespace, seed: int, max_objects_regression: float) -> dict[str, Any]:
    class_rules = {"max_regression": IOU_TOLERANCE, "max_objects_regression": max_objects_regression}
    thresholds = {"min_clean_miou": 0.1, "max_regression": IOU_TOLERANCE, "classes": {GATED_CLASS: class_rules}}
    budget = {"sparsity": arguments.sparsity, "class_sparsity": arguments.class_sparsity, "queries": arguments.queries}
    scenario = {"budget": budget, "thresholds": thresholds}
    data = {"root": arguments.data, "ignore_index": 11}
    return {"seed": seed, "data": data, "critical_classes": [GATED_CLASS], "scenarios": {SCENARIO: scenario}}


def compute_one_sided_regressions(baseline: Report, report: Report) -> tuple[float, float, int]:
    """Return the regressions in mIoU, in the class's IoU and in its objects, from each model's own attacks."""
    result = report.scenarios[SCENARIO]
    before, after = baseline.scenarios[SCENARIO].worst_case, (result.without_transfer or result).worst_case
    before_objects, after_objects = before.objects[GATED_CLASS], after.objects[GATED_CLASS]
    return (
        before.robust_miou - after.robust_miou,
        (before.iou[GATED_CLASS] or 0) - (after.iou[GATED_CLASS] or 0),
        (before_objects.found - before_objects.lost) - (after_objects.found - after_objects.lost),
    )


def run_trial(arguments: argparse.Namespace, directory: Path) -> None:
    check = partial(segguard.check, device=arguments.device, mlflow=False, quiet=True)
    baseline_directory, variant_path = directory / "baseline", directory / "variant.pth"
    baseline = check(arguments.model, build_policy(arguments, 0, 0), first_baseline=True, output=baseline_directory)
    assert baseline.clean is not None
    objects = baseline.scenarios[SCENARIO].worst_case.objects[GATED_CLASS]
    print(
        f"{len(baseline.images)} images; {objects.annotated} objects, {objects.found} detected, {objects.lost} missed"
    )
    class_index = list(baseline.clean.iou).index(GATED_CLASS)
    groups = {"equivalent": list_equivalent_edits(), "harmful": list_harmful_edits(class_index)}

    print("| Model | Paired | mIoU | IoU | Objects | One-sided | mIoU | IoU | Objects |\n" + "|---" * 9 + "|")
    for group, edits in groups.items():
        failures = []
        for seed, (name, edit) in enumerate(edits, start=1):
            if arguments.only and name not in arguments.only:
                continue
            torch.manual_seed(seed)
            checkpoint = torch.load(arguments.model, weights_only=False)
            edit(checkpoint["state_dict"])
            torch.save(checkpoint, variant_path)
            policy = build_policy(arguments, seed, (OBJECT_TOLERANCE + 0.5) / objects.annotated)
            report = check(variant_path, policy, baseline=baseline_directory, output=directory / "variant")
            assert report.baseline and report.baseline.paired
            miou, iou, recall = (rule.value or 0 for _, rule in report.rules if rule.compares)
            own_miou, own_iou, own_objects = compute_one_sided_regressions(baseline, report)
            fails_one_sided = max(own_miou, own_iou) > IOU_TOLERANCE or own_objects > OBJECT_TOLERANCE
            failures.append((not report.passed, fails_one_sided))
            print(
                f"| {name} | {report.verdict} | {miou:+.4f} | {iou:+.4f} | {round(recall * objects.annotated):+d} "
                f"| {'fail' if fails_one_sided else 'pass'} | {own_miou:+.4f} | {own_iou:+.4f} | {own_objects:+d} |",
                flush=True,
            )
        paired_count, one_sided_count = (sum(row[column] for row in failures) for column in range(2))
        print(f"{group}: {paired_count} of {len(failures)} fail paired, {one_sided_count} one-sided", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    # At a larger budget the attacks hide every pedestrian, so the rule on objects could not fail.
    parser.add_argument("--sparsity", type=float, default=0.0001)
    parser.add_argument("--class-sparsity", type=float, default=0.002)
    parser.add_argument("--queries", type=int, default=20)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", help="Run only the variants of these names.")
    with tempfile.TemporaryDirectory() as directory:
        run_trial(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()
