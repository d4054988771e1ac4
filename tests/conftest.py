"""Fixtures for real servers. Each starts when a test first requests it."""

import gc
import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import NEW_RELEASE, OLD_RELEASE, Cluster, Dashboard, KueueCluster, PostgreSQL, Redis, find_program
from tests.harness.distribution import group_and_sort_items
from tests.harness.environment import IN_CI, KUEUE_BIN, ON_POSTGRESQL

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_MISSING_PROGRAM = re.compile(r"(\S+) is not installed")
_DATABASE_FIXTURES = {"db", "transactional_db", "live_server", "serve", "module_serve"}
_KUEUE_FIXTURES = {"start_kueue", "module_start_kueue", "session_start_kueue"}


def pytest_configure(config):
    config.addinivalue_line("markers", "kueue: runs a real Kueue, so it is deselected unless KUEUE_BIN is set")
    gc.set_threshold(50_000, 20, 100)  # as in `serve`; with the default, collections take 5% of the CPU time


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Add the markers `database` and `kueue` by fixture, and deselect `kueue` tests unless KUEUE_BIN is set."""
    for item in items:
        if item.get_closest_marker("django_db") or _DATABASE_FIXTURES.intersection(item.fixturenames):
            item.add_marker("database")
        if _KUEUE_FIXTURES.intersection(item.fixturenames):
            item.add_marker("kueue")
    if not KUEUE_BIN:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("kueue")])
        items[:] = [item for item in items if not item.get_closest_marker("kueue")]
    yield  # pytest and pytest-django sort the items
    if config.getoption("loadgroup", False):
        group_and_sort_items(items)


def _forbid_skipping(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _forbid_skipping((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _forbid_skipping((yield))


def pytest_unconfigure(config):
    """End the output with the areas that were not tested, where a passing run could otherwise hide them."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if skipped := reporter and reporter.stats.get("skipped"):
        areas = sorted({Path(report.fspath).parent.as_posix() for report in skipped})
        programs = sorted({name for report in skipped for name in _MISSING_PROGRAM.findall(report.longrepr[2])})
        reason = f" Install: {', '.join(programs)}." if programs else ""
        reporter.write_line(f"Skipped {len(skipped)} tests in {', '.join(areas)}.{reason}", yellow=True)


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, tmp_path_factory):
    from django.conf import settings

    database = settings.DATABASES["default"]
    if ON_POSTGRESQL:
        database["PORT"] = request.getfixturevalue("postgresql").port
    else:
        # Threads cannot share Django's default, a database in memory.
        database.setdefault("TEST", {})["NAME"] = str(tmp_path_factory.mktemp("database") / "test.sqlite3")


@pytest.fixture(scope="session")
def django_db_keepdb():
    """The database is deleted with its directory, so a thread's unclosed connection cannot fail the teardown."""
    return True


@pytest.fixture(scope="session")
def postgresql():
    """Shared: call `create_database()`. A test that stops the server starts its own, `with PostgreSQL()`."""
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


def _manage_clusters(tmp_path_factory):
    with ExitStack() as stack:

        def start_cluster(release=NEW_RELEASE, recording="", flags=()):
            new_cluster = stack.enter_context(Cluster(tmp_path_factory.mktemp("cluster"), release, flags))
            if recording:
                new_cluster.load_recording(recording)
            return new_cluster

        yield start_cluster


start_cluster = pytest.fixture(_manage_clusters, name="start_cluster")
module_start_cluster = pytest.fixture(_manage_clusters, name="module_start_cluster", scope="module")
session_start_cluster = pytest.fixture(_manage_clusters, name="session_start_cluster", scope="session")


@pytest.fixture(scope="session")
def cluster(session_start_cluster):
    """Shared between tests: name objects with `create_namespace()`, `make_unique_name()` and `create_user()`."""
    return session_start_cluster(NEW_RELEASE)


@pytest.fixture(scope="session")
def old_cluster(session_start_cluster):
    return session_start_cluster(OLD_RELEASE)


@pytest.fixture(scope="session", params=["cluster", "old_cluster"])
def any_cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def recorded_cluster(session_start_cluster):
    """The `defaults` recording. It is shared: undo any change that would alter a verdict."""
    return session_start_cluster(NEW_RELEASE, "defaults")


@pytest.fixture(scope="session")
def old_recorded_cluster(session_start_cluster):
    return session_start_cluster(OLD_RELEASE, "old-release")


def _manage_kueue_clusters(tmp_path_factory):
    with ExitStack() as stack:

        def start_kueue(**options):
            return stack.enter_context(KueueCluster(tmp_path_factory.mktemp("kueue"), **options))

        yield start_kueue


start_kueue = pytest.fixture(_manage_kueue_clusters, name="start_kueue")
module_start_kueue = pytest.fixture(_manage_kueue_clusters, name="module_start_kueue", scope="module")
session_start_kueue = pytest.fixture(_manage_kueue_clusters, name="session_start_kueue", scope="session")


@pytest.fixture(scope="session")
def kueue_cluster(session_start_kueue):
    """A real Kueue with one large node. It is shared: use `create_namespace()`, `create_queue()` and unique names."""
    new_cluster = session_start_kueue()
    new_cluster.create_node()
    return new_cluster


def _manage_dashboards(request, tmp_path_factory):
    with ExitStack() as stack:

        def start_dashboard(*arguments, env=None, ready=True, home=None, **options):
            env = dict(env or {})
            if ON_POSTGRESQL and "DATABASE_URL" not in env:
                env["DATABASE_URL"] = request.getfixturevalue("postgresql").create_database()
            dashboard = Dashboard(*arguments, home=home or tmp_path_factory.mktemp("home"), env=env, **options)
            stack.callback(lambda: print(dashboard.log))  # pytest shows this if the test failed
            stack.callback(dashboard.stop)
            return dashboard.wait_until_ready() if ready else dashboard

        yield start_dashboard


serve = pytest.fixture(_manage_dashboards, name="serve")
module_serve = pytest.fixture(_manage_dashboards, name="module_serve", scope="module")


@pytest.fixture(scope="session")
def browser_type_launch_args(browser_type_launch_args, browser_type):
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    options = browser_type_launch_args | {
        "executable_path": os.environ.get("TEST_CHROMIUM") or find_program("chromium"),
        "args": flags,
    }
    # Each window would render the address bar's popups, which takes 1 s of CPU time per test. Chromium reads only the
    # last --disable-features, so that flag must repeat Playwright's.
    with browser_type.launch(**options) as browser:
        command_line = browser.new_browser_cdp_session().send("SystemInfo.getInfo")["commandLine"]
    playwright_flag = re.findall(r"--disable-features=\S+", command_line)[-1]
    return options | {"args": [*flags, f"{playwright_flag},WebUIOmniboxPopup,WebUIOmniboxAimPopup"]}
