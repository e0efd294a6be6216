"""`extends` and `--set`."""

import json
import random
from pathlib import Path

import jsonschema
import pytest
import yaml

from segguard import InputError
from segguard.policy import dump_policy, load_policy

BASE = """\
data: {root: frames, ignore_index: 11}
critical_classes: [person, rider]
scenarios:
  sparse:
    budget: {sparsity: 1%, queries: 100}
    thresholds: {min_clean_miou: 0.4, min_robust_miou: 0.2}
  weather:
    budget: {corruptions: [fog]}
"""


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(autouse=True)
def _base_policy(_isolated_environment):
    write_files({"shared/base.yaml": BASE})


def test_mappings_merge_lists_replace_and_null_deletes():
    child = """\
extends: [../shared/base.yaml, model.yaml]
critical_classes: [car]
scenarios:
  sparse: {budget: {queries: 5}, thresholds: {min_clean_miou: null}}
  weather: null
"""
    write_files({"team/gate.yaml": child, "team/model.yaml": "model: {mean: 0, std: 1}\ndata: {ignore_index: 7}"})
    scenario = {"budget": {"sparsity": 0.01, "queries": 5}, "thresholds": {"min_robust_miou": 0.2}}
    expected = {
        "name": "gate",
        "model": {"mean": 0, "std": 1},
        "data": {"root": "shared/frames", "ignore_index": 7},
        "critical_classes": ["car"],
        "scenarios": {"sparse": scenario},
    }
    assert dump_policy(load_policy("team/gate.yaml")) == dump_policy(load_policy(expected))


def test_relative_root_belongs_to_the_layer_that_sets_it():
    write_files({"team/gate.yaml": "extends: ../shared/base.yaml\ndata: {root: own}"})
    assert load_policy("team/gate.yaml").data.root == str(Path("team/own").resolve())
    assert load_policy("team/gate.yaml", overrides=["data.root=here"]).data.root == str(Path("here").resolve())
    assert load_policy({"extends": "shared/base.yaml"}).data.root == str(Path("shared/frames").resolve())


def test_shipped_policy_can_be_extended():
    write_files({"gate.yaml": "extends: driving\ndata: {root: city}\nseed: 3"})
    assert dump_policy(load_policy("gate.yaml")) == dump_policy(load_policy("driving", "city")) | {"seed": 3}


def test_any_split_into_two_files_gives_the_same_policy():
    rng = random.Random(0)

    def split_mapping(values):
        parts = {}, {}
        for key, value in values.items():
            if isinstance(value, dict):
                parts[0][key], parts[1][key] = split_mapping(value)
            else:
                rng.choice(parts)[key] = value
        return parts

    for _ in range(20):
        first, second = split_mapping(yaml.safe_load(BASE) | {"name": "base"})
        texts = yaml.safe_dump(first), yaml.safe_dump(second | {"extends": "a.yaml"})
        write_files(dict(zip(("shared/a.yaml", "shared/b.yaml"), texts, strict=True)))
        assert dump_policy(load_policy("shared/b.yaml")) == dump_policy(load_policy("shared/base.yaml"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "seed: 1\nextends: a.yaml"}, r"a.yaml:2: extends: .*cycle: a.yaml → a.yaml"),
        ({"a.yaml": "extends: x/b.yaml", "x/b.yaml": "extends: ../a.yaml"}, "cycle: a.yaml → b.yaml → a.yaml"),
        ({"a.yaml": "extends:\n- shared/base.yaml\n- nowhere.yaml"}, "a.yaml:3: extends: nowhere.yaml: cannot read"),
        ({"a.yaml": "extends: {file: b.yaml}"}, "a.yaml:1: extends: give a policy's path"),
        ({"a.yaml": "extends: [shared/base.yaml, b.yaml]", "b.yaml": "\n\nseed: x"}, "^b.yaml:3: seed"),
        ({"a.yaml": "extends: b.yaml\nseed: y", "b.yaml": BASE + "seed: x"}, "^a.yaml:2: seed"),
        ({"a.yaml": "extends: b.yaml\nscenarios: {sparse: {}}", "b.yaml": BASE.replace("1%", "7")}, "^b.yaml:5: "),
        ({"a.yaml": "extends: shared/base.yaml\nscenarios: {wether: null}"}, "^a.yaml:2: scenarios.wether"),
        ({"a.yaml": "extends: shared/base.yaml\nscenarios: {sparse: {thresholds: null}}"}, "no threshold is set"),
    ],
)
def test_error_names_the_file_and_line_that_set_the_value(files, message):
    write_files(files)
    with pytest.raises(InputError, match=message):
        load_policy("a.yaml")


def test_exponential_inheritance_is_rejected():
    write_files({f"{index}.yaml": f"extends: [{index + 1}.yaml, {index + 1}.yaml]" for index in range(40)})
    write_files({"40.yaml": BASE})
    with pytest.raises(InputError, match="at most 100 files"):
        load_policy("0.yaml")


def test_schema_requires_scenarios_or_extends(command):
    validator = jsonschema.Draft202012Validator(json.loads(command("schema")[1]))
    assert validator.is_valid({"extends": ["driving"], "seed": 1}) and not validator.is_valid({"seed": 1})


def test_report_stores_the_resolved_policy(arguments, command):
    check_arguments = arguments(attacks=["noise"])
    write_files({"child.yaml": "extends: policy.yaml\nseed: 4"})
    code, output = command(*check_arguments, "--policy", "child.yaml", "--set", "scenarios.s.budget.queries=5")
    assert code == 0, output
    stored = json.loads(Path("out/report.json").read_text())["run"]["policy"]
    assert (stored["seed"], stored["scenarios"]["s"]["budget"]["queries"]) == (4, 5) and "extends" not in stored


def test_overrides_apply_in_order():
    overrides = [
        "scenarios.sparse.budget.queries=7",
        "scenarios.sparse.budget.queries = 50",
        "critical_classes=[no, traffic sign]",
        "scenarios.weather=null",
        'scenarios."v1.5"={budget: {epsilon: 2, queries: 3}}',
    ]
    policy = load_policy("shared/base.yaml", overrides=overrides)
    assert {name: scenario.budget.queries for name, scenario in policy.scenarios.items()} == {"sparse": 50, "v1.5": 3}
    assert policy.critical_classes == ("no", "traffic sign")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "write KEY=VALUE"),
        ("seed=", "write KEY=VALUE"),
        ("=1", "write KEY=VALUE"),
        ("data..root=x", "write KEY=VALUE"),
        ("seed=#1", "as a comment"),
        ("seed=[", "not valid YAML"),
        ("sead=1", "unknown key 'sead'"),
        ("scenarios.spares.budget.queries=5", "scenarios.spares.budget"),
        ("scenarios.sparse.budget.queries=many", "scenarios.sparse.budget.queries"),
    ],
)
def test_invalid_override_is_named_in_the_error(override, message):
    with pytest.raises(InputError, match=message) as error:
        load_policy("shared/base.yaml", overrides=[override])
    assert str(error.value).startswith(f"--set {override}")
