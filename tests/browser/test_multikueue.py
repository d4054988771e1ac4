"""The pages of a MultiKueue manager, in Chromium."""

from playwright.sync_api import expect

from tests.browser.helpers import find_page_violations, open_as_operator
from tests.harness import get_recording_path


def test_pages_show_each_worker_without_violations(page, serve):
    manager, worker = (get_recording_path("multikueue", f"{name}.json.gz") for name in ("manager", "worker"))
    dashboard = serve("--from", manager, "--worker", f"ap-east={worker}", env={"KUEUEUI_CLUSTER_NAME": "headquarters"})
    open_as_operator(page, dashboard, "/jobs/codegen-eval/job/index-xgboost/")
    expect(page.locator("#worker-ap-east")).to_contain_text("Position 1")
    page.locator("#worker-ap-south summary").click()
    expect(page.get_by_text("connection refused")).to_be_visible()
    violations = find_page_violations(page)
    page.get_by_role("link", name="Clusters").click()
    expect(page).to_have_title("Clusters · headquarters · kueueui")
    expect(page.locator("#worker-ap-south")).to_contain_text("1 at risk")
    expect(page.locator("#findings")).to_contain_text('has no Namespace "weather-dev"')
    assert not violations + find_page_violations(page)
