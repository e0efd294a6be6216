"""Writing the files that are rendered from `report.json`."""

from pathlib import Path
from typing import TYPE_CHECKING

from segguard.reporting.html import render_report_page
from segguard.reporting.junit import render_junit_xml
from segguard.reporting.markdown import render_summary
from segguard.results.output_directory import HTML_FILE, JUNIT_FILE, SUMMARY_FILE, write_output
from segguard.results.report import Report

if TYPE_CHECKING:
    from segguard.results.store import ReportImageReader


def write_report_files(report: Report, output_directory: Path, image_reader: ReportImageReader | None) -> None:
    """Write the JUnit, Markdown and HTML files. Without `image_reader`, the page has no examples."""
    write_output(output_directory, JUNIT_FILE, render_junit_xml(report))
    write_output(output_directory, SUMMARY_FILE, render_summary(report).encode())
    write_output(output_directory, HTML_FILE, _render_page(report, image_reader).encode())


def _render_page(report: Report, image_reader: ReportImageReader | None) -> str:
    if image_reader is None:
        return render_report_page(report)
    from segguard.reporting.examples import ExampleRenderer  # imports OpenCV, which would delay a policy error

    renderer = ExampleRenderer(image_reader)
    return render_report_page(report, renderer.render_images(), renderer.render_objects(), renderer.render_patterns())
