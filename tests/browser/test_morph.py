"""Client state that must survive a live update. Each test supplies the poll response, so the update is exact."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.helpers import open_as_operator


def send_update(page, html):
    """Answer the page's polls with `html`, and wait until the page has applied it."""
    headers = {"Live-Stamp": "test", "Live-Digest": "test", "Live-Now": "0"}
    body = html.replace('<main id="main"', '<main id="main" data-updated')
    page.route(page.url, lambda route: route.fulfill(body=body, headers=headers, content_type="text/html"))
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("main[data-updated]")).to_be_attached()


@pytest.mark.parametrize("has_move_before", [True, False])
@pytest.mark.parametrize("row_index", [0, 1, 2])
def test_reordering_rows_preserves_focus_selection_and_open_details(page, sample_dashboard, row_index, has_move_before):
    if not has_move_before:
        page.add_init_script("delete Element.prototype.moveBefore")
    open_as_operator(page, sample_dashboard, "/jobs/")
    html = page.request.get(page.url).text()
    rows = re.findall(r'<tr id="job-.*?</tr>', html)[:3]
    row_ids = [re.search(r'id="([^"]+)"', row)[1] for row in rows]
    page.locator("#more-filters summary").click()
    link = page.locator(f"#{row_ids[row_index]} a.name")
    link.focus()
    link.evaluate("(link) => getSelection().selectAllChildren(link)")

    send_update(page, html.replace(rows[0], "").replace(rows[2], rows[2] + rows[0]))

    displayed_ids = page.locator("#jobs tbody tr").evaluate_all("(rows) => rows.map((row) => row.id)")
    assert displayed_ids[:3] == [row_ids[1], row_ids[2], row_ids[0]]
    expect(link).to_be_focused()
    assert page.evaluate("getSelection().toString()") == link.text_content()
    expect(page.locator("#more-filters")).to_have_attribute("open", "")


def test_echoed_value_does_not_overwrite_typed_text(page, sample_dashboard):
    open_as_operator(page, sample_dashboard, "/jobs/")
    html = page.request.get(f"{page.url}?q=tr").text()
    search_input = page.get_by_role("searchbox")
    search_input.focus()
    search_input.evaluate("(input) => { input.value = 'train'; input.setSelectionRange(1, 3); }")

    send_update(page, html)

    expect(search_input).to_have_value("train")
    expect(search_input).to_be_focused()
    assert search_input.evaluate("(input) => [input.selectionStart, input.selectionEnd]") == [1, 3]


def test_autofocus_input_does_not_take_focus_or_scroll(page, sample_dashboard):
    open_as_operator(page, sample_dashboard)
    # The template sets autofocus only for a namespaced scope.
    html = page.request.get(page.url).text().replace('<input id="search"', '<input id="search" autofocus')
    page.locator("#search").evaluate("(input) => (input.autofocus = true)")
    link = page.locator("#capacity a.name").last
    link.focus()
    scroll_offset = page.evaluate("scrollY")

    send_update(page, html)

    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scroll_offset > 0
