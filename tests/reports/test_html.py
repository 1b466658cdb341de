"""The report, in a browser."""

from playwright.sync_api import sync_playwright

from tests.reports.hostile import HOSTILE, hostile_run
from tests.support import recorded


def test_the_report_is_self_contained_and_keeps_names_as_text(cli, tmp_path, program):
    program("dot")
    recording, path = recorded(hostile_run), tmp_path / "report.html"
    assert cli("report", recording.path, "-o", path)[0] == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.title() == recording.path.name
        headings = ["Findings", "Curves", "Time", "Gradients", "Layers", "Workflow", "Trace"]
        assert page.locator("h2").all_inner_texts() == headings
        assert "swallowed-exception" in page.locator(".finding.error").first.inner_text()
        assert HOSTILE in page.locator("pre").last.inner_text()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True] * 8
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
