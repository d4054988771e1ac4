"""Sign-in and sign-out across tabs and history entries, with Chromium's back/forward cache enabled."""

import pytest
from playwright.sync_api import expect

from tests.browser.helpers import open_as_operator, sign_in
from tests.harness import OPERATOR_TOKEN


@pytest.fixture(scope="module")
def dashboard(cluster, module_serve):
    return module_serve("--kubeconfig", cluster.write_kubeconfig(), "--read-only")


@pytest.fixture(scope="module")
def caching_browser(browser_type, browser_type_launch_args):
    browser = browser_type.launch(**browser_type_launch_args, ignore_default_args=["--disable-back-forward-cache"])
    yield browser
    browser.close()


@pytest.fixture
def context(caching_browser):
    with caching_browser.new_context() as new_context:
        yield new_context


@pytest.fixture(autouse=True)
def _accept_unauthorized_responses(console_errors):
    """Each test ends a session. 401 is the right answer to a poll that is then in flight, but Chromium logs it."""
    yield
    console_errors[:] = [error for error in console_errors if "responded with a status of 401" not in error]


def sign_out(page):
    page.get_by_role("button", name="Sign out").click()
    # Wait for every tab: closing a context while one of its tabs starts to navigate can block indefinitely.
    for tab in page.context.pages:
        expect(tab.locator("#token")).to_be_visible()


@pytest.mark.parametrize("path", ["/check/", "/api/v1/jobs"])
def test_back_after_sign_out_shows_no_data(page, dashboard, path):
    open_as_operator(page, dashboard)
    page.goto(dashboard.url + path)
    page.goto(f"{dashboard.url}/jobs/")
    sign_out(page)
    for _ in range(2):
        with page.expect_response(lambda response: response.status in (302, 401), timeout=10_000):
            # Only a new document can satisfy the expectation below. The timer lets `evaluate` return first.
            page.evaluate("document.body.replaceChildren(); setTimeout(() => history.back())")
        expect(page.locator("body")).to_contain_text("Sign in", use_inner_text=True)
        page.wait_for_load_state()


def test_sign_out_clears_other_tabs(page, context, dashboard):
    open_as_operator(page, dashboard, "/check/")
    other_tab = context.new_page()
    other_tab.goto(dashboard.url)
    sign_out(other_tab)
    expect(page.locator("#token")).to_be_visible()


@pytest.mark.parametrize("path", ["/jobs/", "/check/"], ids=["polling", "static"])
def test_older_tab_follows_the_new_user_and_signs_out(page, context, cluster, dashboard, path):
    sign_in(page, dashboard, cluster.tokens["outsider"])
    page.goto(dashboard.url + path)
    expect(page.locator(".account")).to_contain_text("outsider")
    open_as_operator(context.new_page(), dashboard)
    expect(page.locator(".account")).to_contain_text("Operator")
    sign_out(page)
    assert context.request.get(f"{dashboard.url}/api/v1/jobs").status == 401


def test_older_tab_keeps_its_form_when_the_same_user_signs_in_again(page, context, dashboard):
    open_as_operator(page, dashboard, "/check/")
    page.fill("#manifest", "kind: [")
    open_as_operator(context.new_page(), dashboard)
    with page.expect_response(lambda response: response.request.method == "POST") as check:
        page.get_by_role("button", name="Check", exact=True).click()
    assert check.value.status == 200
    sign_out(page)


def test_second_sign_in_tab_signs_in(page, context, cluster, dashboard):
    page.goto(f"{dashboard.url}/jobs/")
    sign_in(context.new_page(), dashboard, cluster.tokens["outsider"])
    page.fill("#token", OPERATOR_TOKEN)
    page.keyboard.press("Enter")
    for tab in context.pages:
        expect(tab.locator(".account")).to_contain_text("Operator")
    assert page.url == f"{dashboard.url}/jobs/"
