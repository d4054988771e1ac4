"""An etcd restore, a silent watch, a skewed clock and an outage, against one `kueueui serve`."""

import shutil
import signal
import subprocess
import time
from datetime import datetime

import pytest

from tests.harness import find_program, make_unique_name, wait_until
from tests.mirror.deployment import CLASS_MISSING
from tests.mirror.inspector import DatabaseInspector
from tests.mirror.proxy import FaultProxy, build_error_response
from tests.mirror.traffic import Tenant

CLOCK_SKEW_SECONDS = -600


@pytest.fixture(scope="module")
def inspector(module_start_cluster, module_serve, tmp_path_factory):
    """The dashboard's clock is CLOCK_SKEW_SECONDS off, and it may not create SubjectAccessReviews."""
    cluster, directory = module_start_cluster(), tmp_path_factory.mktemp("clock")
    cluster.grant_rules("dashboard", {"verbs": ["get", "list", "watch"], "resources": ["*"], "apiGroups": ["*"]})
    (directory / "sitecustomize.py").write_text(
        f"import time\nread_clock = time.time\ntime.time = lambda: read_clock() + {CLOCK_SKEW_SECONDS}\n"
    )
    with FaultProxy(cluster) as proxy:
        kubeconfig = cluster.write_kubeconfig("dashboard", server=proxy.url)
        env = {"PYTHONPATH": directory, "KUEUEUI_WATCH_SECONDS": 60}
        inspector = DatabaseInspector(module_serve("--kubeconfig", kubeconfig, "--read-only", env=env), cluster)
        inspector.proxy, inspector.tenant = proxy, Tenant(cluster)
        yield inspector


def read_job_names(inspector):
    return {job.name for job in inspector.read_records("Job").values()}


def test_times_follow_the_cluster_clock(inspector):
    created_at = time.time()
    inspector.tenant.create_job("timed")
    wait_until(lambda: inspector.read_cause_codes(inspector.tenant.name, "timed"))
    status = inspector.dashboard.get("/api/v1/status").json()
    assert created_at - 2 < datetime.fromisoformat(status["now"]).timestamp() < time.time() + 2
    assert not status["stale"]
    [(first_entry_at,)] = inspector.execute_sql("SELECT min(at) FROM verdicts_timelineentry")
    assert created_at - 2 < first_entry_at < time.time() + 2


def test_status_page_reports_missing_review_permission(inspector):
    page = inspector.dashboard.get("/status/").text
    assert "Users are locked out" in page
    assert "resources: [subjectaccessreviews]" in page


def test_new_class_is_not_reported_missing_during_silent_watch(inspector):
    cluster, name, stalled_at = inspector.cluster, make_unique_name("class"), time.monotonic()
    inspector.proxy.should_stall = lambda request: (
        request.resource == "workloadpriorityclasses" and request.is_watch and request.received_at < stalled_at
    )
    cluster.create(cluster.build_kueue_object("WorkloadPriorityClass", name, value=1))
    inspector.tenant.create_job(name, priority_class=name)
    assert CLASS_MISSING not in wait_until(lambda: inspector.read_cause_codes(inspector.tenant.name, name))
    assert wait_until(lambda: inspector.read_records("WorkloadPriorityClass"), timeout=10)


def test_start_during_outage_serves_stale_verdicts_and_recovers(inspector):
    dashboard = inspector.dashboard
    inspector.tenant.create_job("stored")
    wait_until(lambda: inspector.read_cause_codes(inspector.tenant.name, "stored"))
    dashboard.stop(signal.SIGTERM)
    inspector.proxy.interceptor = lambda request: build_error_response(503)
    try:
        dashboard.start()
        dashboard.wait_until_ready()
        response = dashboard.get(f"/api/v1/jobs/{inspector.tenant.name}/job/stored")
        assert (response.status_code, response.headers["Kueueui-Data"]) == (200, "stale")
    finally:
        inspector.proxy.clear_faults()
    inspector.tenant.create_job("after-outage")
    assert wait_until(lambda: inspector.read_cause_codes(inspector.tenant.name, "after-outage"))


def test_etcd_restore_is_repaired_after_revision_passes_cursor(inspector, tmp_path):
    cluster, tenant, dashboard = inspector.cluster, inspector.tenant, inspector.dashboard

    def run_etcdctl(*arguments):
        command = [find_program("etcdctl"), f"--endpoints={cluster.etcd_url}", "snapshot", *arguments]
        subprocess.run(command, check=True, capture_output=True)

    restored_job = tenant.create_job("restored")
    run_etcdctl("save", tmp_path / "snapshot")
    cluster.delete(restored_job)
    tenant.create_job("lost")
    wait_until(lambda: "lost" in read_job_names(inspector))
    dashboard.stop()
    cursor = int(inspector.read_watch_state("Job").cursor)
    cluster.stop_apiserver()
    cluster.etcd.stop()

    shutil.rmtree(cluster.directory / "etcd")
    run_etcdctl("restore", tmp_path / "snapshot", f"--data-dir={cluster.directory / 'etcd'}")
    cluster.etcd.start()
    cluster.start_apiserver()
    while int(tenant.create_job(make_unique_name("new"))["metadata"]["resourceVersion"]) <= cursor:
        pass
    dashboard.start()
    dashboard.wait_until_ready()
    expected_names = {job["metadata"]["name"] for job in cluster.list_objects("batch/v1", "Job")}
    assert "restored" in expected_names and "lost" not in expected_names
    wait_until(lambda: read_job_names(inspector) == expected_names)
    inspector.wait_until_consistent()
