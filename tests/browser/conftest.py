import pytest
from playwright.sync_api import expect

from tests.harness import Dashboard

# A long timeout, so that CPU contention does not fail a test.
expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def sample_dashboard(tmp_path_factory):
    """Nothing can change the sample's jobs, so all modules share one server."""
    home = tmp_path_factory.mktemp("home")
    with Dashboard("--sample", home=home, env={"KUBECONFIG": home / "ignored"}) as dashboard:
        yield dashboard.wait_until_ready()


@pytest.fixture(autouse=True)
def console_errors(page):
    """Fail the test on any browser console error. A test that causes errors on purpose clears this list."""
    errors = []

    def record_error(message):
        # Chromium requests /favicon.ico for a JSON document, which cannot name an icon.
        if message.type == "error" and not message.location["url"].endswith("/favicon.ico"):
            errors.append(f"{page.url}: {message.text} ({message.location['url']})")

    page.on("console", record_error)
    page.on("pageerror", lambda error: errors.append(f"{page.url}: {error}"))
    yield errors
    assert not errors, "\n".join(errors)
