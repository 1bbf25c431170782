"""The sign-off in a real browser."""

import re
from dataclasses import replace

import pytest

from holdback.decide.release.options import Acceptance
from holdback.decide.release.sign_off import write_sign_off
from tests.release.made_up import MODEL, release, served, with_weights

HOSTILE = '</title><script>document.title = "ran"</script><img src="x"> `code` {{ 7 }} & "quotes"'
LONG = Acceptance(by="Dr. Alexandra Featherstonehaugh, Chief Information Security Officer", until="2999-06-30")


@pytest.fixture
def show(browser, tmp_path):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(result):
        write_sign_off(result, tmp_path)
        page.goto((tmp_path / "sign-off.html").as_uri())
        return page

    yield open_page
    assert requests == [page.url]
    page.close()


def test_six_customers_with_long_names_print_on_one_sheet_and_fit_a_phone(show):
    names = [f"Consolidated International Widget Manufacturing Holdings {number} GmbH" for number in range(6)]
    customers = [with_weights(names[0], accept=LONG), *(served(name, "split", accept=LONG) for name in names[1:])]
    page = show(release(*customers))
    for paper in ("A4", "Letter"):
        assert len(re.findall(rb"/Type /Page\b(?!s)", page.pdf(format=paper))) == 1
    text = page.locator("main").inner_text()
    for wanted in (*names, MODEL.fingerprint, "2027-01-15", LONG.by, "until 2999-06-30", "Signature", "11.3.3"):
        assert wanted in text
    assert (text.count("not tested in a copy"), "traceable" in text.lower()) == (5, False)
    for width in (1100, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text(show):
    customer = with_weights(HOSTILE, accept=Acceptance(by=HOSTILE, until="2999-06-30"))
    page = show(release(customer, model=replace(MODEL, name=HOSTILE)))
    assert page.title().endswith(HOSTILE)
    assert page.locator("script, img").count() == 0
    assert page.locator("#customers bdi").inner_text() == HOSTILE
    assert page.locator("#customers td").last.inner_text() == f"{HOSTILE}, until 2999-06-30"


def test_a_release_that_fails_has_no_line_to_sign(show):
    text = show(release(with_weights(), served(accept=None))).locator("main").inner_text()
    assert "Do not release: 1 of 2 customers does not pass" in text
    assert "Signature" not in text
