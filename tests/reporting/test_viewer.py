"""The HTML report in a real browser."""

import shutil
from pathlib import Path

import pytest

import segguard
from tests.support import toys

PHONE_VIEWPORT = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def open_report(data, tmp_path_factory):
    """Open a failed check's page. It must send no request and log no error, including a CSP violation."""
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    output, errors = tmp_path_factory.mktemp("report"), []
    scenarios = {
        "s": {
            "budget": {"sparsity": 0.02, "queries": 4},
            "attacks": ["spgd"],
            "thresholds": {"classes": {"person": {"min_robust_iou": 0.99, "max_iou_drop": 0.01}}},
        },
        "dense": {"budget": {"epsilon": 64, "queries": 4}, "attacks": ["auto"]},
    }
    policy = toys.make_policy(data, report_only=False, scenarios=scenarios, critical_classes=["person"])
    policy["objects"] = {"found": 0.99, "lost": 0.98}  # so that a short attack hides every object
    segguard.check(toys.VulnerableModel(), policy, output=output, device="cpu", mlflow=False, quiet=True)
    url = (output / "report.html").as_uri()

    def open_page(**options):
        page = browser.new_page(**options)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on(
            "request", lambda request: request.url.startswith((url, "data:", "blob:")) or errors.append(request.url)
        )
        page.goto(url)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield open_page
    assert not errors


def list_visible_layers(page):
    return [image.get_attribute("alt").split()[0] for image in page.locator("#layers img").all()]


def get_layer_bounds(page):
    return page.locator("#layers").bounding_box()


def test_viewer_responds_to_mouse_and_keyboard(open_report):
    page = open_report()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.locator('[data-layer="clean"]').first.click()
    assert list_visible_layers(page) == ["Clean"] and "person IoU" in page.inner_text("#viewer-title")
    for action in ("after", "prediction", "changes"):
        page.click(f'[data-action="{action}"]')
    assert list_visible_layers(page) == ["Attacked", "Attacked", "Changed"]

    fitted = get_layer_bounds(page)
    page.mouse.move(500, 300)
    page.mouse.dblclick(500, 300)
    zoomed = get_layer_bounds(page)
    assert zoomed["width"] > 2 * fitted["width"]
    assert (500 - zoomed["x"]) / zoomed["width"] == pytest.approx((500 - fitted["x"]) / fitted["width"], abs=0.001)
    page.mouse.down()
    page.mouse.move(540, 300)
    page.mouse.up()
    assert get_layer_bounds(page)["x"] == pytest.approx(zoomed["x"] + 40, abs=1)
    page.mouse.wheel(0, 150)
    page.locator("#zoom").filter(has_not_text=f"{round(100 * zoomed['width'] / 48)}%").wait_for()
    assert get_layer_bounds(page)["width"] < zoomed["width"]

    for key in ("Space", "m", "a", "0"):
        page.keyboard.press(key)
    assert list_visible_layers(page) == ["Clean", "Annotation"] and get_layer_bounds(page) == fitted
    page.keyboard.press("+")
    page.keyboard.press("ArrowDown")
    assert get_layer_bounds(page)["width"] > fitted["width"] and get_layer_bounds(page)["y"] < fitted["y"] - 60
    page.keyboard.press("PageDown")
    assert "The outlined failure" in page.inner_text("#viewer-title")
    page.keyboard.press("Escape")
    assert page.is_hidden("#viewer")
    page.keyboard.press("Enter")  # the focus is back on the thumbnail
    assert page.is_visible("#viewer")


def test_phone_layout_shows_every_metric_and_supports_pinch_zoom(open_report):
    page = open_report(viewport=PHONE_VIEWPORT, has_touch=True, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    for element in page.locator("tr.breached td:not(:empty), .bar svg").all():
        bounds = element.bounding_box()
        assert bounds["width"] > 20 and bounds["x"] + bounds["width"] <= PHONE_VIEWPORT["width"]
    red_channel_script = "element => getComputedStyle(element).{}.match(/\\d+/)[0] * 1"
    assert page.locator("body").evaluate(red_channel_script.format("backgroundColor")) < 50
    assert page.locator(".charts text").first.evaluate(red_channel_script.format("fill")) > 200

    page.locator('[data-layer="attacked"]').first.tap()
    fitted, session = get_layer_bounds(page), page.context.new_cdp_session(page)
    for kind, spread in (("touchStart", 40), ("touchMove", 80), ("touchEnd", 0)):
        touch_points = [{"x": 195 + side * spread, "y": 450, "id": side + 1} for side in (-1, 1) if spread]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touch_points})
    assert get_layer_bounds(page)["width"] == pytest.approx(2 * fitted["width"], rel=0.02)
    page.tap('[data-action="before"]')
    assert list_visible_layers(page) == ["Clean"]


def test_space_toggles_the_attack_and_back_closes_the_viewer(open_report):
    page = open_report()
    page.locator('.dense [data-layer="changes"]').first.click()
    assert float(page.locator("#layers .changes").evaluate("image => getComputedStyle(image).opacity")) < 0.5
    page.click('[data-action="prediction"]')
    page.keyboard.press("Space")
    assert list_visible_layers(page) == ["Clean", "Clean", "Change,"] and page.is_visible("#layers .outline")
    page.evaluate("history.back()")
    page.locator("#viewer").wait_for(state="hidden")
    assert page.url.endswith("report.html") and page.is_visible("h1")


def test_missed_objects_are_sortable_and_open_with_their_outline(open_report):
    page = open_report()
    table = page.locator(".objects").first
    for is_descending in (False, True):
        table.get_by_role("button", name="Image").click()
        names = table.locator("tbody td:nth-last-child(2)").all_inner_texts()
        assert len(set(names)) > 1 and names == sorted(names, reverse=is_descending)
    table.locator(".strip").first.click()
    assert names[0] in page.inner_text("#viewer-title") and list_visible_layers(page) == ["attacked", "attacked-labels"]
    outline, bounds = page.locator("#layers .outline").bounding_box(), get_layer_bounds(page)
    assert bounds["x"] <= outline["x"] and 0 < outline["width"] < bounds["width"]


def test_no_table_is_cut_off_at_any_width(open_report):
    page = open_report()
    for width in (390, 700, 701, 850, 1024, 1440):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator(".fit, .scroll, html").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")


def test_links_and_the_viewer_work_in_a_sandboxed_frame_like_mlflows(open_report):
    page = open_report()
    source = Path.from_uri(page.url).read_text()
    page.goto("about:blank")
    page.set_content('<iframe sandbox="allow-scripts" width="1000" height="600"></iframe>')
    set_source = "(frame, source) => frame.src = URL.createObjectURL(new Blob([source], {type: 'text/html'}))"
    page.locator("iframe").evaluate(set_source, source)
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="What was tested").click()
    assert abs(frame.locator("#run").bounding_box()["y"]) < 50
    frame.locator(".strip").first.click()
    frame.locator('[data-action="close"]').click()
    assert frame.locator("#viewer").is_hidden() and frame.locator("#run").count() == 1


def test_thumbnail_expands_without_javascript(open_report):
    page = open_report(java_script_enabled=False)
    thumbnail = page.locator('[data-layer="attacked"]').first
    initial_width = thumbnail.bounding_box()["width"]
    thumbnail.click()
    assert thumbnail.bounding_box()["width"] > 2 * initial_width and page.is_hidden("#viewer")
