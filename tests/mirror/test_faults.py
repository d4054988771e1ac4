"""Fault injection against the embedded steps.

The `deployment` fixture changes the cluster during each test, and then asserts that nothing is lost or duplicated.
"""

import resource
import socket
import time

import pytest

from tests.harness import build_crd, make_unique_name, wait_until
from tests.harness.environment import ON_POSTGRESQL
from tests.mirror.deployment import CLASS_MISSING, SHORT_TIMEOUTS, Deployment, limit_page_size
from tests.mirror.proxy import FaultProxy, build_error_response


@pytest.fixture(scope="module")
def shared_deployment(module_start_cluster, module_serve):
    cluster = module_start_cluster()
    cluster.bind_shipped_roles("dashboard", "events", "actions")
    bindings = cluster.bind_shipped_roles("dashboard", "read")
    with FaultProxy(cluster) as proxy:
        kubeconfig = cluster.write_kubeconfig("dashboard", server=proxy.url)
        deployment = Deployment(cluster, proxy, module_serve("--kubeconfig", kubeconfig, env=SHORT_TIMEOUTS))
        deployment.bindings, deployment.kubeconfig = bindings, kubeconfig
        yield deployment


@pytest.fixture
def deployment(shared_deployment):
    with shared_deployment.run_under_traffic():
        yield shared_deployment
    assert "Traceback" not in shared_deployment.dashboard.log


def test_restart_after_kill_resumes_list_watch_and_action(deployment):
    with deployment.stall_list_and_action(job_count=1):
        deployment.dashboard.stop()
        deployment.proxy.clear_faults()
        deployment.traffic.wait_for_changes()
        deployment.proxy.requests.clear()
        deployment.dashboard.start()
        deployment.dashboard.wait_until_ready()
        assert deployment.get_list_requests("jobs")
        assert not deployment.get_list_requests("workloads")


def test_expired_continue_token_restarts_list(deployment):
    rejected_requests = []

    def expire_first_continue_token(request):
        if "continue" in request.query and not rejected_requests:
            rejected_requests.append(request)
            return build_error_response(410)
        return limit_page_size(request)

    deployment.expire_cursor("jobs", expire_first_continue_token)
    wait_until(lambda: sum("continue" not in request.query for request in deployment.get_list_requests("jobs")) == 2)


def test_api_server_restart_expires_cursors_and_triggers_relist(deployment):
    deployment.proxy.interceptor = lambda request: build_error_response(503)
    wait_until(lambda: deployment.inspector.read_watch_state("Job").state == "failing")
    deployment.traffic.wait_for_changes()
    deployment.cluster.stop_apiserver()
    deployment.proxy.clear_faults()
    assert deployment.inspector.read_status().stale
    assert deployment.dashboard.get("/readyz").ok
    assert deployment.dashboard.get("/api/v1/jobs").json()["results"]
    deployment.cluster.start_apiserver()
    wait_until(lambda: deployment.get_list_requests("jobs"), timeout=60)


def test_retry_waits_for_retry_after_header(deployment):
    deployment.proxy.interceptor = lambda request: (
        request.resource == "workloads" and build_error_response(429, **{"Retry-After": "2"})
    )
    started_at = time.monotonic()

    def get_request_times():
        return [
            request.received_at
            for request in deployment.proxy.requests
            if request.resource == "workloads" and request.received_at > started_at
        ]

    wait_until(lambda: len(get_request_times()) >= 2)
    first, second, *_ = get_request_times()
    assert second - first >= 2


def test_stalled_watch_marks_kind_stale_instead_of_reporting_class_missing(deployment):
    plural, name = "workloadpriorityclasses", make_unique_name("class")
    deployment.proxy.should_stall = lambda request: request.resource == plural and request.is_watch
    deployment.cluster.create(deployment.cluster.build_kueue_object("WorkloadPriorityClass", name, value=1))
    deployment.proxy.interceptor = lambda request: (
        request.resource == plural and not request.is_watch and build_error_response(503)
    )
    wait_until(lambda: "WorkloadPriorityClass" in deployment.inspector.read_status().coverage.stale)
    deployment.tenant.create_job(name, priority_class=name)
    assert CLASS_MISSING not in wait_until(lambda: deployment.inspector.read_cause_codes(deployment.tenant.name, name))


def test_rotated_token_is_reloaded_from_kubeconfig(deployment):
    old_token = deployment.cluster.tokens["dashboard"]
    new_user = deployment.cluster.create_user()
    bindings = deployment.cluster.bind_shipped_roles(new_user, "read", "events", "actions")
    original_kubeconfig = deployment.kubeconfig.read_text()
    new_token = deployment.cluster.tokens[new_user]
    for token, revoked in ((new_token, old_token), (old_token, new_token)):
        deployment.kubeconfig.write_text(original_kubeconfig.replace(old_token, token))
        deployment.proxy.requests.clear()
        deployment.proxy.interceptor = lambda request, revoked=revoked: (
            request.token == revoked and build_error_response(401)
        )
        wait_until(
            lambda token=token: any(
                request.token == token and request.is_watch for request in deployment.proxy.requests
            )
        )
    for binding in bindings:
        deployment.cluster.delete(binding)


def test_revoked_permissions_keep_records_as_stale_until_restored(deployment):
    job = deployment.tenant.create_job(make_unique_name("retained"))
    wait_until(lambda: job["metadata"]["uid"] in deployment.inspector.read_records("Job"))
    for binding in deployment.bindings:
        deployment.cluster.delete(binding)
    wait_until(lambda: deployment.inspector.read_watch_state("Job").state == "forbidden")
    assert "resources: [jobs]" in deployment.inspector.read_watch_state("Job").rbac_rule
    assert deployment.inspector.read_status().stale
    assert deployment.inspector.read_cause_codes(deployment.tenant.name, job["metadata"]["name"])
    deployment.bindings[:] = deployment.cluster.bind_shipped_roles("dashboard", "read")


def test_unavailable_conversion_webhook_marks_kind_stale_and_keeps_records(deployment):
    crd = build_crd("ray.io/v1alpha1", "RayCluster")
    versions = crd["spec"]["versions"]
    versions.append(versions[0] | {"name": "v1", "storage": False})
    deployment.cluster.install_crds(crd)
    metadata = {"name": "ray", "namespace": deployment.tenant.name, "labels": {"kueue.x-k8s.io/queue-name": "main"}}
    ray_cluster = deployment.cluster.create(
        {"apiVersion": "ray.io/v1alpha1", "kind": "RayCluster", "metadata": metadata}
    )
    wait_until(lambda: deployment.inspector.read_records("RayCluster"))
    assert deployment.inspector.read_watch_state("RayCluster").api_version == "ray.io/v1"
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        client_config = {"url": f"https://127.0.0.1:{non_listening_socket.getsockname()[1]}/convert"}
        webhook = {"clientConfig": client_config, "conversionReviewVersions": ["v1"]}
        deployment.cluster.patch(crd, {"spec": {"conversion": {"strategy": "Webhook", "webhook": webhook}}})
        wait_until(lambda: deployment.inspector.read_watch_state("RayCluster").state == "failing", timeout=60)
        assert list(deployment.inspector.read_records("RayCluster")) == [ray_cluster["metadata"]["uid"]]
        assert "RayCluster" in deployment.inspector.read_status().coverage.stale
    deployment.cluster.patch(crd, {"spec": {"conversion": {"strategy": "None", "webhook": None}}})


def test_crd_is_mirrored_when_installed_and_absent_when_deleted(deployment):
    crd = build_crd("workload.codeflare.dev/v1beta2", "AppWrapper")
    deployment.cluster.install_crds(crd)
    metadata = {"name": "wrapped", "namespace": deployment.tenant.name, "labels": {"kueue.x-k8s.io/queue-name": "main"}}
    deployment.cluster.create(
        {"apiVersion": "workload.codeflare.dev/v1beta2", "kind": "AppWrapper", "metadata": metadata}
    )
    wait_until(lambda: deployment.inspector.read_records("AppWrapper"))
    deployment.cluster.delete(crd)
    wait_until(lambda: deployment.inspector.read_watch_state("AppWrapper").state == "absent")
    assert not deployment.inspector.read_records("AppWrapper")
    assert "AppWrapper" not in deployment.inspector.read_status().coverage.unread


def test_full_disk_stops_mirror_writes_but_not_reads(deployment):
    if ON_POSTGRESQL:
        deployment.inspector.execute_sql(
            "ALTER TABLE mirror_mirrorstate ADD CONSTRAINT full_disk CHECK (false) NOT VALID"
        )
    else:
        _, hard_limit = resource.prlimit(deployment.dashboard.pid, resource.RLIMIT_FSIZE)
        for pid in deployment.dashboard.list_pids():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard_limit))
    try:
        deployment.traffic.wait_for_changes()
        last_heartbeat_at = deployment.inspector.read_mirror_state().heartbeat_at
        deployment.traffic.wait_for_changes(30)
        assert deployment.inspector.read_mirror_state().heartbeat_at == last_heartbeat_at
        assert deployment.dashboard.get("/api/v1/jobs").json()["results"]
    finally:
        if ON_POSTGRESQL:
            deployment.inspector.execute_sql("ALTER TABLE mirror_mirrorstate DROP CONSTRAINT full_disk")
        else:
            for pid in deployment.dashboard.list_pids():
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard_limit, hard_limit))


def test_schema_version_change_discards_records_and_relists(deployment):
    deployment.dashboard.stop()
    deployment.inspector.execute_sql(
        "UPDATE mirror_mirrorstate SET schema_version = 'older', watch_states = 'unreadable'"
    )
    deployment.inspector.execute_sql("UPDATE mirror_mirroredobject SET record = 'unreadable'")
    deployment.dashboard.start()
    deployment.dashboard.wait_until_ready()
    assert deployment.get_list_requests("jobs")
