"""End-to-end tests of `kueueui serve`, run as a subprocess."""

import os
import re
import signal
import socket
import stat

import pytest
import requests

from tests.harness import NEW_RELEASE, OLD_RELEASE, build_rbac_rule, get_recording_path, run_kueueui, wait_until
from tests.harness.environment import SECRET_KEY
from tests.mirror.deployment import CLASS_MISSING
from tests.mirror.inspector import DatabaseInspector
from tests.mirror.proxy import FaultProxy
from tests.mirror.traffic import PRIORITY_CLASS_LABEL, Tenant, build_object_reference


def get_causes(dashboard, namespace, name):
    response = dashboard.get(f"/api/v1/jobs/{namespace}/job/{name}")
    assert response.ok
    return {cause["code"]: cause for cause in response.json()["causes"]}


@pytest.mark.parametrize("release", [NEW_RELEASE, OLD_RELEASE])
def test_missing_priority_class_is_reported_until_created(release, request, serve):
    cluster = request.getfixturevalue("recorded_cluster" if release == NEW_RELEASE else "old_recorded_cluster")
    user = cluster.create_user()
    cluster.bind_shipped_roles(user, "read")
    dashboard = serve("--read-only", env={"KUBECONFIG": cluster.write_kubeconfig(user)})
    inspector = DatabaseInspector(dashboard, cluster)
    job = next(job for job in inspector.read_records("Job").values() if job.labels.get(PRIORITY_CLASS_LABEL) == "low")
    assert '"low"' in get_causes(dashboard, job.namespace, job.name)[CLASS_MISSING]["message"]
    assert not inspector.read_status().kinds_with_problems
    inspector.wait_until_consistent()
    rows = inspector.execute_sql("SELECT record FROM mirror_mirroredobject")
    assert not any("canary-do-not-store" in record_json for (record_json,) in rows)
    priority_class = cluster.create(cluster.build_kueue_object("WorkloadPriorityClass", "low", value=1))
    try:
        wait_until(lambda: CLASS_MISSING not in get_causes(dashboard, job.namespace, job.name))
    finally:
        cluster.delete(priority_class)
    wait_until(lambda: CLASS_MISSING in get_causes(dashboard, job.namespace, job.name))


def test_namespaced_rbac_mirrors_one_namespace_and_reports_unread_kinds(cluster, serve):
    own_tenant, other_tenant, user = Tenant(cluster), Tenant(cluster), cluster.create_user()
    cluster.grant_rules(user, build_rbac_rule("get list watch", "*", "*"), namespace=own_tenant.name)
    own_tenant.create_job("train", priority_class="unreadable")
    other_tenant.create_job("train")
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig(user), "--namespace", own_tenant.name, "--read-only")
    inspector = DatabaseInspector(dashboard, cluster)
    assert {record.namespace or record.name for record in inspector.read_records().values()} == {own_tenant.name}
    assert list(get_causes(dashboard, own_tenant.name, "train")) == ["unknown"]
    assert "workloadpriorityclasses" in inspector.read_watch_state("WorkloadPriorityClass").rbac_rule
    assert not inspector.read_status().stale


@pytest.fixture(scope="module")
def helm_deployment(cluster, module_serve):
    """A dashboard with a generated token, on a cluster whose Kueue objects have a Helm release's non-default names."""
    namespace = cluster.create_namespace()
    labels = {"app.kubernetes.io/name": "kueue", "control-plane": "controller-manager"}
    container = {"name": "manager", "image": "kueue:v0.19.1", "args": ["--feature-gates=One=true,Other=false"]}
    pod = {"containers": [container], "volumes": [{"name": "config", "configMap": {"name": "my-kueue-manager-config"}}]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    config_yaml = "apiVersion: config.kueue.x-k8s.io/v1beta2\nleaderElection: {resourceName: mine.kueue.x-k8s.io}"

    def create_object(api_version, kind, metadata, **fields):
        metadata |= {"namespace": namespace}
        return cluster.create({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})

    manager = create_object(
        "apps/v1", "Deployment", {"name": "my-kueue-controller-manager", "labels": labels}, spec=spec
    )
    create_object(
        "v1", "ConfigMap", {"name": "my-kueue-manager-config"}, data={"controller_manager_config.yaml": config_yaml}
    )
    create_object("coordination.k8s.io/v1", "Lease", {"name": "mine.kueue.x-k8s.io"})
    with FaultProxy(cluster) as proxy:
        env = {"KUEUEUI_OPERATOR_TOKEN": None, "KUEUEUI_EVENTS": "false"}
        dashboard = module_serve("--kubeconfig", cluster.write_kubeconfig(server=proxy.url), env=env)
        cluster.delete(manager)  # other tests' dashboards must not discover this Deployment
        yield DatabaseInspector(dashboard, cluster), proxy


@pytest.fixture
def inspector(helm_deployment):
    return helm_deployment[0]


@pytest.fixture
def proxy(helm_deployment):
    return helm_deployment[1]


def test_kueue_config_and_lease_are_found_without_list_requests(inspector, proxy):
    [config] = inspector.read_records("ConfigMap").values()
    assert config.name == "my-kueue-manager-config"
    [installation] = inspector.read_records("KueueInstallation").values()
    assert (installation.version, installation.gates) == ("0.19.1", {"One": True, "Other": False})
    [lease] = wait_until(lambda: inspector.read_records("Lease")).values()
    assert lease.name == "mine.kueue.x-k8s.io"
    assert not [request for request in proxy.requests if request.resource in ("configmaps", "leases")]


def test_printed_link_signs_in_and_data_files_have_mode_0600(inspector):
    dashboard = inspector.dashboard
    link = re.search(r"http://\S+\?token=\S+", dashboard.log)[0]
    with requests.Session() as browser:
        browser.trust_env = False
        assert browser.get(f"{dashboard.url}/api/v1/jobs").status_code == 401
        assert browser.get(link).url == f"{dashboard.url}/"
    files = list(dashboard.data_dir.iterdir())
    assert "secret-key" in [file.name for file in files]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_pod_events_are_stored_only_for_job_pods(inspector):
    tenant = Tenant(inspector.cluster)
    unrelated_pod = tenant.create_pod("unrelated")
    tenant.create_event(unrelated_pod)
    job_pod_event = tenant.create_event(
        tenant.create_pod("job-pod", ownerReferences=[build_object_reference(tenant.create_job("train"))])
    )
    wait_until(lambda: job_pod_event["metadata"]["uid"] in inspector.read_records("Event"))
    events = [event for event in inspector.read_records("Event").values() if event.namespace == tenant.name]
    assert [event.involved_object.name for event in events] == ["job-pod"]
    assert inspector.read_records("Pod")[unrelated_pod["metadata"]["uid"]].name == ""


def test_change_outside_allowlist_does_not_rewrite_row(inspector):
    tenant = Tenant(inspector.cluster)
    job = tenant.create_job("train")
    sequence_query = f"SELECT sequence FROM mirror_mirroredobject WHERE uid = '{job['metadata']['uid']}'"
    initial_sequence = wait_until(lambda: inspector.execute_sql(sequence_query))
    inspector.cluster.patch(job, {"spec": {"ttlSecondsAfterFinished": 5}})
    tenant.create_job("later")
    wait_until(lambda: inspector.read_cause_codes(tenant.name, "later"))
    assert inspector.execute_sql(sequence_query) == initial_sequence


def test_usage_based_queue_order_is_read_from_visibility_api(inspector, proxy):
    tenant, group = Tenant(inspector.cluster), "visibility.kueue.x-k8s.io"
    names = [tenant.create_workload(tenant.create_job(name))["metadata"]["name"] for name in ("first", "second")]
    api_root = f"/apis/{group}/v1beta2"
    responses = {
        "/apis": inspector.cluster.request("GET", "/apis"),
        api_root: {"resources": [{"name": "clusterqueues/pendingworkloads"}]},
        f"{api_root}/clusterqueues/{tenant.name}/pendingworkloads": {
            "items": [{"metadata": {"namespace": tenant.name, "name": name}} for name in reversed(names)]
        },
    }
    responses["/apis"]["groups"].append({"name": group, "versions": [{"version": "v1beta2"}]})
    proxy.interceptor = lambda request: request.path in responses and (200, responses[request.path], {})
    inspector.cluster.patch(
        tenant.cluster_queue, {"spec": {"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}}
    )
    try:
        [order] = wait_until(lambda: inspector.read_records("PendingOrder")).values()
        assert order.workloads == ((tenant.name, names[1]), (tenant.name, names[0]))
    finally:
        inspector.cluster.delete(tenant.cluster_queue)
        proxy.clear_faults()


def test_startup_fails_when_database_mirrors_another_cluster(cluster, old_cluster, serve, postgresql, tmp_path):
    env = {"DATABASE_URL": postgresql.create_database(), "KUEUEUI_SECRET_KEY": SECRET_KEY}
    first = serve("--kubeconfig", cluster.write_kubeconfig(), env=env | {"KUEUEUI_EVENTS": "false"})
    assert first.stop(signal.SIGTERM) == 0
    assert_startup_fails(
        tmp_path,
        "differs from the cluster that this database mirrors",
        "--kubeconfig",
        old_cluster.write_kubeconfig(),
        env=env,
    )


def test_namespace_option_is_refused_on_database_of_all_namespaces(cluster, serve, postgresql, tmp_path):
    env = {"DATABASE_URL": postgresql.create_database(), "KUEUEUI_SECRET_KEY": SECRET_KEY}
    arguments = "--kubeconfig", cluster.write_kubeconfig(), "--read-only"
    serve(*arguments, env=env).stop()
    assert_startup_fails(tmp_path, "This database mirrors all namespaces", *arguments, "-n", "default", env=env)


def test_file_source_is_never_stale_and_removes_temporary_files(serve, tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    dashboard = serve("--from", get_recording_path("defaults"), env={"TMPDIR": temporary_directory})
    response = dashboard.get("/api/v1/jobs", params={"cause": CLASS_MISSING})
    assert response.json()["results"]
    assert response.headers["Kueueui-Data"] == "current"
    assert dashboard.stop(signal.SIGINT) == 0
    assert not list(temporary_directory.iterdir())


def assert_startup_fails(home, message, *arguments, env=None):
    """Assert that `serve` exits with status 2 and one line on standard error, which contains `message`."""
    result = run_kueueui("serve", "--port", 0, *arguments, home=home, env=env)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert message in line


def test_startup_fails_when_cluster_is_unreachable(cluster, tmp_path):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        kubeconfig = cluster.write_kubeconfig(server=f"https://127.0.0.1:{non_listening_socket.getsockname()[1]}")
        assert_startup_fails(tmp_path, "Connection refused", "--kubeconfig", kubeconfig)


def test_startup_fails_when_credentials_are_rejected(cluster, tmp_path):
    kubeconfig = cluster.write_kubeconfig()
    kubeconfig.write_text(kubeconfig.read_text().replace(cluster.tokens["admin"], "expired"))
    assert_startup_fails(tmp_path, "does not accept the credentials", "--kubeconfig", kubeconfig)


def test_startup_fails_when_kueue_is_not_installed(start_cluster, tmp_path):
    assert_startup_fails(tmp_path, "Kueue is not installed", "--kubeconfig", start_cluster(None).write_kubeconfig())


def test_missing_kubeconfig_does_not_fall_back_to_sample(tmp_path):
    assert_startup_fails(tmp_path, "no such file", env={"KUBECONFIG": tmp_path / "missing"})


def test_sample_cannot_be_combined_with_cluster_options(tmp_path):
    assert_startup_fails(tmp_path, "--sample cannot be combined with --kubeconfig", "--sample", "--context", "prod")


def test_startup_fails_when_port_is_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert_startup_fails(tmp_path, "Address already in use", "--port", listener.getsockname()[1])


def test_startup_fails_when_input_file_is_malformed(tmp_path):
    (tmp_path / "dump.json").write_text('{"items": [')
    assert_startup_fails(tmp_path, "dump.json", "--from", "dump.json")


@pytest.mark.parametrize(("name", "value"), [("KUEUEUI_READ_ONLY", "ture"), ("KUEUEUI_RETENTION_DAYS", "-1")])
def test_startup_fails_when_setting_is_invalid(tmp_path, name, value):
    assert_startup_fails(tmp_path, name, env={name: value})


def test_child_processes_exit_with_a_killed_server_and_the_server_with_a_killed_child(cluster, serve):
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig(), "--read-only")
    assert len(dashboard.list_pids()) > 3
    dashboard.popen.kill()
    dashboard.popen.wait()
    wait_until(lambda: not dashboard.list_pids())
    dashboard.stop()

    dashboard.start()
    dashboard.wait_until_ready()
    os.kill(next(pid for pid in dashboard.list_pids() if pid != dashboard.pid), signal.SIGKILL)
    assert dashboard.popen.wait(30) == 2
    assert "process exited with status -9" in dashboard.log
