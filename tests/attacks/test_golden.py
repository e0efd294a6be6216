"""Each attack's result on a toy model is pinned, so that a change of behavior needs a new `version`.

Where the model's and the attack's arithmetic are both exact, the adversarial examples are pinned. Any other search
takes another path under another build's rounding, so its robust mIoU is pinned as an upper bound.

After raising a version, run `SEGGUARD_PIN=1 pytest tests/attacks/test_golden.py`. It pins new versions only.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segguard
from segguard.attacks import ATTACKS
from tests.support import paths, toys

GOLDEN_DIRECTORY = paths.FIXTURES / "golden"
CASES = {
    f"{name}-{attack.threat}-{attack.access}" if index else name: (name, attack)
    for name, searches in ATTACKS.items()
    for index, attack in enumerate(searches)
    if attack.threat != "corruption"  # test_corruptions.py pins those
}
EXACT_CASES = {"noise", "noise-linf-labels", "noise-patch-labels", "pixle", "sparse_rs", "hide-sparse-labels"}
MIOU_TOLERANCE = 0.03  # or half of the pinned drop, if that is less
LINF_EPSILONS = {"cloak": 80}  # enough to change some of the toy's labels
DEFAULT_EPSILON = 36
HIDING_BUDGET = {"pixels": 150, "queries": 30}  # enough for the toy to miss a person


@pytest.mark.parametrize("case", CASES)
def test_attack_result_matches_its_pinned_version(case, data, check):
    model = toys.IntegerModel() if case in EXACT_CASES else toys.VulnerableModel()
    policy = toys.make_policy(data, critical_classes=["person"], scenarios={"s": toys.make_scenario(*CASES[case])})
    if CASES[case][1].threat == "linf":
        policy["scenarios"]["s"]["budget"] = {"epsilon": LINF_EPSILONS.get(case, DEFAULT_EPSILON), "queries": 90}
    if case == "hide":
        policy["scenarios"]["s"]["budget"] = HIDING_BUDGET
    budget = policy["scenarios"]["s"]["budget"]
    if "sparsity" in budget:  # the pins follow the searches, not the default source of the caps
        policy["scenarios"]["s"]["budget"] = budget | {"class_area_source": "prediction"}
    report = check(model, policy, exact=True, deterministic=True)
    (attack,) = report.scenarios["s"].attacks.values()
    actual = {"version": attack.version, "robust_miou": round(attack.robust_miou, 4)}
    if case in EXACT_CASES:
        segguard.replay("out", model=model, device="cpu", save_images="images")
        pixels = np.stack([Image.open(path) for path in sorted(Path("images").rglob("*.png"))])
        actual["images"] = hashlib.sha256(pixels.data).hexdigest()[:16]

    pin = GOLDEN_DIRECTORY / f"{case}.json"
    if os.environ.get("SEGGUARD_PIN") and (not pin.exists() or json.loads(pin.read_text())["version"] < attack.version):
        pin.write_text(json.dumps(actual) + "\n")
    expected = json.loads(pin.read_text())
    hint = f"If {CASES[case][0]} was meant to change, raise its version and pin it again."
    assert (actual["version"], actual.get("images")) == (expected["version"], expected.get("images")), hint
    tolerance = min(MIOU_TOLERANCE, (report.clean.miou - expected["robust_miou"]) / 2)
    assert tolerance > 0, "The pinned result does not lower the mIoU, so it bounds nothing."
    assert actual["robust_miou"] <= expected["robust_miou"] + tolerance, hint
