"""The examples, charts and next steps of the HTML report."""

import base64
import io
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import segguard
from segguard import Report
from segguard.data import open_dataset
from segguard.policy import load_policy
from segguard.reporting import charts, html
from segguard.reporting.charts import render_scenario_charts
from segguard.reporting.examples import CROP_SIZE, MAX_IMAGE_EXAMPLES, ExampleRenderer, select_worst_images
from segguard.reporting.layers import ExampleArrays, LayerEncoder, create_class_colors
from segguard.reporting.next_steps import suggest_next_steps
from segguard.reporting.writer import write_report_files
from segguard.results.store import ReportImageReader, ResultStore
from segguard.utils.pixel_format import RGB8
from tests.support import paths, toys

STORED = paths.STORED
PERSON_RULE = {"classes": {"person": {"min_robust_iou": 0.99}}}


def create_image_reader(report, directory="out", data=None):
    policy = load_policy(report.run.policy, data)
    return ReportImageReader(
        report, ResultStore(Path(directory)), open_dataset(policy.data, tuple(report.clean.iou), None, policy.seed)
    )


def decode_layer(stack, name):
    (layer,) = (layer for layer in stack.layers if layer.name == name)
    return np.array(Image.open(io.BytesIO(layer.content)))


def parse_suggested_commands(report):
    return {
        shlex.split(step.command)[1]: shlex.split(step.command) for step in suggest_next_steps(report) if step.command
    }


@pytest.fixture
def failed_report(data, check):
    policy = toys.make_policy(data, ["noise"], thresholds=PERSON_RULE, critical_classes=["person"])
    policy["data"]["slices"] = {"rest": "[12]*"}
    return check(toys.VulnerableModel(), policy)


def test_next_step_commands_quote_the_output_directory(arguments, command):
    directory = "-it's $HOME"
    assert command(*arguments(attacks=["noise"], thresholds=PERSON_RULE), f"--output={directory}")[0] == 1
    report = Report.load(directory)
    steps = parse_suggested_commands(report)
    assert command(*steps["replay"][1:])[0] == 0 and len(list(Path(directory).glob("worst/s/*.png"))) == 3
    assert steps["harden"][2:6] == steps["calibrate"][2:6] == ["--model", report.run.model, "--policy", "policy.yaml"]
    assert steps["harden"][-2:] == ["--output", "toy-hardened.pt"]

    report.run.trainable = False
    assert "harden" not in parse_suggested_commands(report)
    report.verdict = "pass"
    assert list(parse_suggested_commands(report)) == ["replay"]


def test_in_memory_model_gets_a_python_replay_command(failed_report):
    (code,) = (step.command for step in suggest_next_steps(failed_report) if step.command)
    assert eval(code, {"segguard": segguard, "model": toys.VulnerableModel()}) < 1e-3


def test_images_are_ranked_by_the_metric_of_the_breached_rule(failed_report):
    result, (rule,) = failed_report.scenarios["s"], failed_report.scenarios["s"].rules
    for selections in (result.worst_case.class_picks["person"], result.slices["rest"].class_picks["person"]):
        for selection, robust_iou in zip(selections, (0.5, 0.1, 0.3), strict=False):
            selection.attack, selection.clean_iou, selection.robust_iou = "noise", 0.9, robust_iou
    ranked = select_worst_images(failed_report, 12)
    assert [example.image_index for example in ranked] == [1, 2, 0]
    assert ranked[0].caption.startswith("person IoU 0.900 → 0.100") and rule.rule in ranked[0].gallery_title

    rule.slice = "rest"
    assert [example.image_index for example in select_worst_images(failed_report, 12)] == [2, 1]


def test_missed_object_example_contains_the_clean_and_attacked_crops(failed_report):
    result = failed_report.scenarios["s"]
    objects = result.worst_case.objects["person"]
    missed = objects.each[-1]
    missed.hidden_by, missed.pixels_to_hide, objects.lost = result.worst_case.picks[missed.image], 9, 1
    objects.pixels_to_hide[-1], result.rules[0].counts_objects = 9, True
    image_reader = create_image_reader(failed_report)
    renderer = ExampleRenderer(image_reader)
    (rendered_image,), (rendered_object,) = renderer.render_images(), renderer.render_objects()
    assert rendered_image.example.image_index == missed.image and rendered_image.example.caption.startswith(
        "1 of 1 person object missed"
    )

    top, left, height, width = rendered_object.window
    strip = np.array(Image.open(io.BytesIO(rendered_object.strip.content)).convert("RGB"))
    layers = dict(zip(rendered_object.strip.captions, np.hsplit(strip, strip.shape[1] // width), strict=True))
    clean = image_reader.load_clean_sample(missed.image)[0]
    attacked = image_reader.load_attacked_image(missed.image, missed.hidden_by.round, missed.hidden_by.candidate, clean)
    for layer, image in (("clean", clean), ("attacked", attacked)):
        assert np.array_equal(layers[layer], image[top : top + height, left : left + width])
    assert (
        top <= missed.box[0] <= top + height - missed.box[2] and left <= missed.box[1] <= left + width - missed.box[3]
    )
    assert "Missed objects by changed pixels" in html.render_report_page(
        failed_report, [rendered_image], [rendered_object]
    )


def test_single_changed_pixel_of_a_large_image_is_cropped_and_marked():
    clean, labels = np.zeros((1024, 2048, 3), np.uint8), np.zeros((1024, 2048), np.uint8)
    attacked, attacked_labels = clean.copy(), labels.copy()
    attacked[701, 1501], attacked_labels[690:720, 1490:1520] = 255, 1
    attacked_labels[:200, :200] = 2  # more errors, but of another class
    arrays, encoder = (
        ExampleArrays(clean, attacked, labels, attacked_labels, None),
        LayerEncoder(create_class_colors(None, 3), is_dense=False),
    )
    top, left, *_ = window = arrays.find_error_window(1, *CROP_SIZE)
    assert np.argwhere(
        decode_layer(encoder.encode_layers(arrays.crop_to_window(window)), "attacked")[..., 0]
    ).tolist() == [[701 - top, 1501 - left]]
    marked = np.argwhere(decode_layer(encoder.encode_layers(arrays, lossless=False, downsampling_factor=4), "changes"))
    assert marked.mean(axis=0).tolist() == [701 // 4, 1501 // 4] and len(marked) > 20


class RandomImageReader:
    """Returns incompressible images and label maps."""

    def __init__(self, report, size):
        rng = np.random.default_rng(0)
        self.report, self.dataset = report, SimpleNamespace(pixel_format=RGB8)
        self.images = rng.integers(256, size=(2, *size, 3), dtype=np.uint8)
        self.label_maps = rng.integers(3, size=(2, *size), dtype=np.uint8)

    def load_clean_sample(self, image):
        return self.images[0], self.label_maps[0]

    def load_attacked_image(self, *candidate):
        return self.images[1]

    def load_prediction(self, image_index, *candidate):
        return self.label_maps[1 if candidate else 0]


def test_page_stays_under_10_mb_for_many_scenarios_of_dense_noise(failed_report):
    result = failed_report.scenarios["s"]
    result.threat = "linf"
    for detected in result.worst_case.objects["person"].each:
        detected.hidden_by, detected.box = result.worst_case.picks[0], (0, 0, 30, 40)
    result.worst_case.iou |= {f"class {index}": 0.5 for index in range(4000)}
    failed_report.clean.iou |= result.worst_case.iou
    failed_report.scenarios = {f"s{index}": result for index in range(150)}
    renderer = ExampleRenderer(RandomImageReader(failed_report, (360, 480)))
    examples = renderer.render_images()
    page = html.render_report_page(failed_report, examples, renderer.render_objects())
    assert len(page.encode()) < 10e6 and "The size limit of this page omits" in page
    assert page.count('<details class="example') == len(examples) == MAX_IMAGE_EXAMPLES
    assert all(rendered.panels[1].stack.is_lossless for rendered in examples)


def test_page_lists_2000_missed_objects_within_10_mb(failed_report):
    result = failed_report.scenarios["s"]
    objects = result.worst_case.objects["person"]
    fields = {"hidden_by": result.worst_case.picks[0], "box": (0, 0, 20, 10)}
    objects.each = [
        objects.each[0].model_copy(update=fields | {"pixels_to_hide": 2000 - index}) for index in range(2000)
    ]
    renderer = ExampleRenderer(RandomImageReader(failed_report, (360, 480)))
    page = html.render_report_page(failed_report, renderer.render_images(), renderer.render_objects())
    assert re.findall(r"<td>person<td>(\d+)<", page) == [str(count) for count in range(1, 2001)]
    assert page.count("data:image/webp") == 2000 and len(page.encode()) < 10e6


def test_format_1_report_renders_as_html(tmp_path):
    report = Report.load(STORED / "check")
    write_report_files(report, tmp_path, create_image_reader(report, STORED / "check", STORED / "data"))
    sources = re.findall(r'src="data:image/png;base64,([^"]+)"', Path("report.html").read_text())
    assert sources and all(Image.open(io.BytesIO(base64.b64decode(source))).width for source in sources)


def test_chart_selection_depends_on_the_threat_and_the_attacks(failed_report):
    result = failed_report.scenarios["s"]
    assert render_scenario_charts(result) == {}
    result.attacks["noise"].searches = True
    assert list(render_scenario_charts(result)) == ["queries", "sparsity"]
    result.threat = "linf"
    assert list(render_scenario_charts(result)) == ["queries"]


@given(st.lists(st.tuples(st.integers(0, 10**7), st.integers(-1000, 1000)), min_size=1), st.booleans())
def test_chart_points_lie_within_the_axes(points, log_x):
    chart = charts.render_line_chart("<\x1b>", {"a": [(x, y / 1000) for x, y in points]}, "x", "y", log_x)
    svg = ElementTree.fromstring(chart)
    coordinates = np.array([pair.split(",") for pair in svg.find(".//{*}polyline").get("points").split()], float)
    assert len(coordinates) == len(points) and (coordinates >= 0).all() and (coordinates <= (304, 170)).all()
    assert svg.find("{*}title").text == "<\\x1b>"
