"""Sign-in helpers, and accessibility and layout checks that apply to every page."""

from axe_playwright_python.base import AXE_SCRIPT

from tests.harness import OPERATOR_TOKEN


def open_as_operator(page, dashboard, path="/"):
    # Signing in again would end the open page's session, and its next poll would log a 401.
    is_signed_in = (
        page.url.startswith(f"{dashboard.url}/")
        and page.locator(".account", has_text="operator").count()
        and page.request.get(f"{dashboard.url}/check/", max_redirects=0).ok
    )
    token_query = "" if is_signed_in else f"{'&' if '?' in path else '?'}token={OPERATOR_TOKEN}"
    page.goto(f"{dashboard.url}{path}{token_query}")


def sign_in(page, dashboard, token):
    page.goto(dashboard.url)
    page.fill("#token", token)
    page.keyboard.press("Enter")
    page.wait_for_url(f"{dashboard.url}/")


def find_page_violations(page):
    """Return the serious and critical axe violations in both themes, and any horizontal overflow."""
    messages = []
    page.evaluate(AXE_SCRIPT)
    for scheme, options in (("light", {}), ("dark", {"runOnly": ["color-contrast", "link-in-text-block"]})):
        page.emulate_media(color_scheme=scheme)
        violations = page.evaluate(
            "async (options) => (await axe.run(options)).violations", {"resultTypes": ["violations"], **options}
        )
        messages += [
            f"{page.url} ({scheme}): {violation['id']} at {node['target']}"
            for violation in violations
            if violation["impact"] in ("serious", "critical")
            for node in violation["nodes"][:3]
        ]
    return messages + find_overflows(page)


def find_overflows(page):
    messages = []
    for width in (360, 900, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        if overflow_px := page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth"):
            messages.append(f"{page.url}: {overflow_px} px too wide at {width} px")
    return messages
