"""Every kind of page, in a real browser."""

import dataclasses

import pytest

import holdback
from holdback.core.codec import to_json
from tests.support.stored import RESULTS, STORED, label

HOSTILE = '</title><script>document.title = "ran"</script><img src="x"> $\\frac{$ & "quotes"'


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some runs, and checks that it asked for nothing else."""
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(*runs):
        page.goto(holdback.report(*runs, out=tmp_path / "page.html").as_uri())
        return page

    yield open_page
    assert requests == [page.url]
    page.close()


@pytest.mark.parametrize("path", RESULTS, ids=label)
def test_a_page_fits_wide_and_narrow_screens(show, path):
    page, result = show(path), holdback.load_result(path)
    assert page.locator("pre").last.inner_text() == result.command
    assert {line.replace("`", "") for line in result.not_tried} <= set(page.locator("li").all_text_contents())
    for width in (1100, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg:visible").count() == page.locator("figure").count()


@pytest.mark.parametrize("kind", ["plan", "verify", "sweep"])
def test_a_users_text_stays_text(show, tmp_path, kind):
    result = holdback.load_result(STORED / "format-1" / kind)
    changes = {"model": dataclasses.replace(result.model, name=HOSTILE), "command": HOSTILE, "base": HOSTILE}
    (tmp_path / "result.json").write_text(to_json(dataclasses.replace(result, **changes, not_tried=(HOSTILE,))))
    page = show(tmp_path)
    assert page.title().endswith(HOSTILE)
    assert page.locator("script, img").count() == 0
    assert page.locator("pre").last.inner_text() == HOSTILE
