"""Adding rules to a policy never turns a breach into a pass."""

import random

import pytest

from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec
from segguard.planning import plan_attacks
from segguard.policy import load_policy
from tests.support import toys

BUDGETS = {
    "sparse": {"sparsity": 0.02, "queries": 6},
    "linf": {"epsilon": 60, "queries": 6},
    "patch": {"patch": 0.1, "queries": 6},
    "corruption": {"corruptions": ["fog"], "severity": 5},
}
THRESHOLD = 0.01
ROAD, PERSON = 1, 2
CLASS_KEYS = ["min_clean_iou", "min_robust_iou", "max_iou_drop", "max_objects_lost", "max_false_positives_per_image"]


@pytest.mark.parametrize("threat", BUDGETS)
@pytest.mark.parametrize("critical_count", range(3))
def test_added_rules_change_no_attack_run(threat, critical_count, check, tmp_path):
    """Rules of any kind on any class, critical or not, leave every run as it was and can only add others."""
    rng = random.Random(f"{threat} {critical_count}")
    root = toys.write_scenes(tmp_path / "data", [(40, 48)])
    policy = toys.make_policy(root, critical_classes=rng.sample(["person", "road"], critical_count), report_only=False)
    policy["seed"] = rng.randrange(1000)
    scenario = {"budget": BUDGETS[threat], "access": rng.choice(["labels", "gradients"]), "score_at": []}
    rules = [(name, key) for name in toys.CLASSES for key in CLASS_KEYS]
    rng.shuffle(rules)

    def check_rules(rule_count):
        thresholds = {"min_robust_miou": 0.99, "classes": {}}
        for name, key in reversed(rules[:rule_count]):  # so that the added rules come first
            thresholds["classes"].setdefault(name, {})[key] = THRESHOLD
        report = check(toys.VulnerableModel(), policy | {"scenarios": {"s": scenario | {"thresholds": thresholds}}})
        assert report.verdict == "fail"
        return report.scenarios["s"]

    def list_runs(result):
        return [(attack.name, attack.queries, attack.sparsity, attack.iou) for attack in result.attacks.values()]

    before, after = check_rules(3), check_rules(7)
    assert all(run in list_runs(after) for run in list_runs(before))
    assert after.worst_case.robust_miou <= before.worst_case.robust_miou
    assert all(after.worst_case.iou[name] <= iou for name, iou in before.worst_case.iou.items())


@pytest.mark.parametrize(
    ("attacks", "critical_classes", "class_rules", "expected"),
    [
        (["auto"], ["person"], {"sky": "min_clean_iou", "person": "min_robust_iou"}, {"auto": (PERSON,)}),
        (["auto"], ["person"], {"road": "min_robust_iou"}, {"auto": (PERSON,), "auto-road": (ROAD,)}),
        (["auto", "segpar"], [], {"road": "max_iou_drop"}, {"auto": (), "auto-road": (ROAD,), "segpar": ()}),
        (["noise"], ["person", "road"], {"road": "max_objects_lost"}, {"noise": (), "hide": (ROAD,)}),
        (["hide"], ["road"], {"road": "max_objects_lost"}, {"hide": (ROAD,)}),
        (["hide"], ["person", "road"], {"road": "max_objects_lost"}, {"hide": (PERSON, ROAD), "hide-road": (ROAD,)}),
        (
            ["hide"],
            [],
            dict.fromkeys(["road", "person"], "max_objects_lost"),
            {"hide": (ROAD,), "hide-person": (PERSON,)},
        ),
    ],
)
def test_ruled_class_gets_its_own_run_with_all_queries(attacks, critical_classes, class_rules, expected):
    thresholds = {"classes": {name: {key: THRESHOLD} for name, key in class_rules.items()}}
    policy = load_policy(toys.make_policy(".", attacks, thresholds=thresholds, critical_classes=critical_classes))
    runs = plan_attacks(policy, load_model(toys.VulnerableModel(), ModelSpec("toy", policy.model), ()))
    assert {run.settings.key: run.target_classes or run.object_classes for run in runs} == expected
    assert all(run.queries == 30 for run in runs if run.attack.is_search)
