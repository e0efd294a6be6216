"""Escaping of user-supplied names in every output format."""

import csv
import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import segguard
from segguard.reporting import markdown, tables
from segguard.reporting.benchmark import render_csv
from segguard.reporting.charts import render_scenario_charts
from segguard.tracking.client import sanitize_key
from segguard.utils.files import escape_directory_name
from segguard.utils.logging import redact
from tests.support import toys

CLASS_NAMES = ["<script>alert(1)</script>", "=1+1 | $x$ [/b]", "person, rider\x1b[2J\n::error::"]


@pytest.fixture
def report(data, check):
    rules = {"min_robust_miou": 0.1, "classes": {name: {"min_robust_iou": 0.99} for name in CLASS_NAMES}}
    policy = toys.make_policy(
        data, [{"name": "weave", "label": "_$<b>"}], thresholds=rules, model=toys.MODEL | {"classes": CLASS_NAMES}
    )
    policy["scenarios"] = {"../<i>": policy["scenarios"]["s"]}
    return check(toys.VulnerableModel(), policy, quiet=False)


def test_names_are_escaped_on_the_console_in_xml_in_html_and_in_paths(capsys, report):
    output = capsys.readouterr().out
    assert "[/b]" in output and "\x1b[2J" not in output and "\n::error" not in output
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "3")
    page = Path("out/report.html").read_text()
    assert page.count("<script>") == 1 and "&lt;script&gt;alert(1)" in page and "\x1b" not in page
    for chart in render_scenario_charts(report.scenarios["../<i>"]).values():
        assert "_$<b>" in "".join(ElementTree.fromstring(chart).itertext()) or "objects missed" in chart
    assert suite[1].get("name") == f"classes.{CLASS_NAMES[0]}.min_robust_iou"
    segguard.replay("out", model=toys.VulnerableModel(), save_images="png")
    assert len(list(Path("png").glob("*/*/*.png"))) == 3 * len(report.scenarios["../<i>"].attacks)


@given(st.text("ab_*`[]()<>&|\\~#!$:@/.w ", min_size=1).map(str.strip).filter(bool))
def test_markdown_cells_render_as_their_text(text):
    rendered = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .render(markdown.render_table(tables.Table(["h"], [[text]])))
    )
    (cell,) = ElementTree.fromstring(rendered).iter("td")
    assert cell.text == text and not len(cell)


@given(
    st.lists(
        st.text(min_size=1, max_size=200) | st.sampled_from(["person, rider", "person (rider)", ".."]), unique=True
    )
)
def test_mlflow_keys_and_directory_names_are_valid_and_distinct(names):
    from mlflow.utils.validation import _validate_metric_name

    keys = {"/".join([sanitize_key(name)] * 3) for name in names}
    directories = {Path(escape_directory_name(name)).name for name in names} - {"", ".."}
    assert len(keys) == len(directories) == len(names)
    for key in keys:
        _validate_metric_name(key)


def test_csv_cells_are_not_formulas():
    rows = list(csv.reader(io.StringIO(render_csv(tables.Table(["a", "b"], [["=1+1", "x, y"]])).decode())))
    assert rows[1] == ["'=1+1", "x, y"]


def test_credentials_are_redacted(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t0ken")
    assert redact("http://me:p@ss@host/x?key=1 and t0ken") == "http://***@host/x?*** and ***"
