"""Loading and validating a policy file."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from segguard import InputError
from segguard.config.base import find_class_index
from segguard.policy import dump_policy, load_policy
from tests.support.paths import ROOT
from tests.support.processes import run_python

CLEAN = """\
name: gate
data:
  root: frames
critical_classes: [person]
scenarios:
  sparse:
    budget: {sparsity: 0.05, queries: 1000}
    attacks: [segpar, {name: sparse_rs, reward: standard}]
    thresholds:
      min_robust_miou: 0.3
"""


def load_text(content, **options):
    Path("p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_policy("p.yaml", **options)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("0.05", "5%"),
        CLEAN.replace("0.05", "5 %"),
        CLEAN.replace("0.05", "5e-2"),
        CLEAN.replace("0.05", "'0.05'"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("[person]", "person"),
        CLEAN.replace("segpar", "SegPAR"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("{sparsity: 0.05,", "{<<: {sparsity: 0.05, queries: 5},"),
        CLEAN.replace("  root", "  format: Folder\n  root"),
        "---\n" + CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_encoding_and_notation_variants_load_identically(variant):
    assert load_text(variant) == load_text(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.05", "5", r"p.yaml:7: .*sparsity: 5 is not a fraction.*5% or 0.05"),
        ("0.05", ".nan", "not a number"),
        ("0.05", "nan", "not a number"),
        ("0.3", "", "p.yaml:10: .*has no value"),
        ("0.3", "0,3", "not a number"),
        ("name: gate", "name:\xa0gate", "non-breaking space"),
        ("  root", "\troot", "p.yaml:3: .*a tab"),
        ("min_robust_miou", "min_robust_iou", "p.yaml:10: .*Did you mean 'min_robust_miou'"),
        ("reward:", "rewards:", "p.yaml:8: .*Did you mean 'reward'"),
        ("[segpar,", "[segpra,", "Did you mean 'segpar'"),
        ("[segpar,", "[sparse_rs,", "listed twice"),
        ("[segpar,", "[cloak,", "epsilon"),
        ("1000", "1", "queries is 1"),
        ("1000", "1.5", "queries"),
        ("1000", "1.000", "ambiguous"),
        ("gate", "[" * 100_000, "deep|depth"),
        ("queries: 1000", "queries: 9, epsilon: 4", "own scenario"),
        ("name: gate", "name: gate\nname: other", "p.yaml:2: 'name' is already set on line 1"),
        ("name: gate", "version: 2", "version"),
        ("name: gate", "report_only: true", "has thresholds"),
        ("name: gate", "model: {mean: 123.7, std: 58}", "0-1 scale"),
        ("name: gate", "model: {mean: 0.5}", "together"),
        ("      min_robust_miou: 0.3", "      classes: {person: {}}", "any model would pass"),
        ("      min_robust_miou: 0.3", "      classes: {person: {max_cloaked: 0.5}}", "runs cloak"),
        ("frames", "$NOT_SET_ANYWHERE/x", "NOT_SET_ANYWHERE, which is not set"),
        (CLEAN, "", "a YAML mapping"),
        (CLEAN, CLEAN + "---\n" + CLEAN, "not valid YAML"),
    ],
    ids=lambda text: text[:20],
)
def test_validation_error_names_its_cause(old, new, message):
    with pytest.raises(InputError, match=message):
        load_text(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "content",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "a: &a [*a]",
        "a: " + "[" * 50 + "]" * 50,
        "#" * (1 << 21),
    ],
    ids=["aliases", "cycle", "depth", "bytes"],
)
def test_policy_above_the_size_limits_is_rejected(content):
    with pytest.raises(InputError, match="at most"):
        load_text(content)


def test_paths_are_relative_to_the_policy_and_expand_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SET", "b")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/p.yaml").write_text(CLEAN.replace("frames", "../${SET}"))
    assert load_policy("a/p.yaml").data.root == str(tmp_path / "b")
    assert load_text(CLEAN.replace("frames", "$UNSET"), data="c").data.root == str(tmp_path / "c")


def test_class_sparsity_defaults_to_sparsity():
    assert load_text(CLEAN).scenarios["sparse"].budget.class_sparsity == 0.05


def test_class_names_stay_strings_and_match_after_normalization():
    assert load_text(CLEAN.replace("[person]", "[no, 010]")).critical_classes == ("no", "010")
    assert find_class_index("Traffic_Sign", ["car", "traffic sign"]) == 1
    assert find_class_index("Car", ["car", "Car"]) == 1
    with pytest.raises(InputError, match="ambiguous"):
        find_class_index("CAR", ["car", "Car"])


@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("{}[]:,-&*!|>'\"%#\t\n <0.5ae\0é", max_size=6))
def test_any_edit_gives_a_policy_or_an_input_error(start, deleted_count, inserted):
    try:
        policy = load_text(CLEAN[:start] + inserted + CLEAN[start + deleted_count :])
    except InputError as error:
        assert str(error).startswith("p.yaml")
    else:
        assert load_policy(dump_policy(policy)) == policy


@given(st.integers(0, 10_000))
def test_percentage_parses_to_the_exact_fraction(hundredths):
    budget = load_text(CLEAN.replace("0.05", f"{hundredths / 100}%")).scenarios["sparse"].budget
    assert budget.sparsity == float(f"{hundredths}e-4")


@pytest.mark.parametrize("path", sorted(ROOT.glob("policies/*.yaml")), ids=lambda path: path.name)
def test_shipped_policies_load_and_match_the_schema(path, command):
    assert load_policy(path, data=".").name == path.stem
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(command("schema")[1]))


def test_schema_rejects_an_unknown_key(command):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("reward:", "rewrd:")), json.loads(command("schema")[1]))


def test_help_a_policy_error_and_the_plugin_never_import_torch():
    Path("p.yaml").write_text(CLEAN.replace("0.05", "5"))
    script = """
import sys, segguard.pytest_plugin
from segguard.cli import run
print(run(["--help"]), run(["check", "--model", "m", "--policy", "p.yaml"]), "torch" in sys.modules)
"""
    assert run_python("-c", script).stdout.endswith("0 2 False\n")


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("root: frames", "root: frames\n  sample: 1.000", "4: data.sample: '1.000' is ambiguous"),
        ("sparsity: 0.05", "pixels: 1.000", "'1.000' is ambiguous"),
        ("name: gate", "objects: {min_area: 2.000}", "'2.000' is ambiguous"),
        ("root: frames", "root: frames\n  list:", "4: 'list' has no value"),
        ("queries: 1000", "queries: 1000, class_sparsity: ", "7: 'class_sparsity' has no value"),
        ("min_robust_miou: 0.3", "<<: {min_robust_miou: 0.3}\n      <<: {}", "11: '<<' is already set on line 10"),
    ],
)
def test_ambiguous_blank_and_repeated_values_are_rejected(original, replacement, message):
    with pytest.raises(InputError, match=message):
        load_text(CLEAN.replace(original, replacement))
