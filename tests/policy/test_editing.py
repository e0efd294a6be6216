"""An edited policy parses to the requested values and keeps every comment."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segguard.policy.editing import parse_values, read_policy_text, update_policy_text
from tests.support.paths import ROOT

IRREGULAR_POLICY = """\
# Größe ✓ header
name: "a # not a comment"
reason: >
  folded text
critical_classes:
- person  # first
- no
base: &base
  sparsity: 010  # octal
  queries: 5
scenarios:
    a:
        budget: {sparsity: 1e-3,  # inside a flow mapping
                 queries: 5}  # after it
        thresholds: &rules
            # own line
            min_robust_miou: 0.1  # trailing

    # about b
    b:
        budget:
            <<: *base  # merged
            queries: 6
        thresholds: *rules  # aliased
# footer"""
TEXTS = [IRREGULAR_POLICY, (ROOT / "policies/driving.yaml").read_text(), '{"name": "json", "data": {"root": "."}}']
SCALARS = st.sampled_from(["0.5", "no", "null", "a: b", "x # y", "traffic light", "é", "a\nb", "", None])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(SCALARS.filter(bool), inner, max_size=2)
)


def mutate_values(values, data):
    """Delete, replace and add random keys at every depth."""
    if not isinstance(values, dict):
        return values
    operations = {key: data.draw(st.sampled_from(["keep"] * 4 + ["delete", "replace"])) for key in values}
    mutated = {
        key: data.draw(VALUES) if operation == "replace" else mutate_values(values[key], data)
        for key, operation in operations.items()
        if operation != "delete"
    }
    return mutated | data.draw(st.dictionaries(st.just("added"), VALUES))


@pytest.mark.parametrize("text", TEXTS, ids=["irregular", "driving", "json"])
@given(data=st.data())
def test_random_edits_keep_every_comment(text, data):
    values = mutate_values(parse_values(text), data)
    edited = update_policy_text(text, values)
    assert parse_values(edited) == values
    comments = re.findall("#.*", text.replace("# not a comment", ""))
    assert all(comment in edited for comment in comments)


def test_edit_changes_only_the_affected_lines():
    text = "a:\n  x: 1  # why\n  y: 2  # old\n\n# about b\nb: 5e-2\n"
    values = {"a": {"x": 0.00002, "z": {"person": {"k": True}}}, "b": "5e-2"}
    expected = "a:\n  x: 0.00002  # why\n  # old\n  z:\n    person: {k: true}\n\n# about b\nb: 5e-2\n"
    assert update_policy_text(text, values) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encoding_and_line_endings_are_normalized(encoding):
    Path("policy.yaml").write_text(IRREGULAR_POLICY, encoding=encoding, newline="\r\n")
    assert read_policy_text(Path("policy.yaml")) == IRREGULAR_POLICY
