"""One dashboard on two real API servers, which hold the recorded manager and worker. No controller runs."""

import csv
import io
import json
from contextlib import ExitStack

import pytest
import yaml

from tests.builders import build_job, build_pod_set
from tests.harness import (
    Process,
    build_product_environment,
    build_rbac_rule,
    find_free_port,
    get_recording_path,
    run_kueueui,
    wait_until,
)
from tests.harness.dashboard import SCRIPTS_DIRECTORY

KUEUE_GROUP = "kueue.x-k8s.io"


@pytest.fixture(scope="module")
def manager(module_start_cluster):
    cluster = module_start_cluster()
    cluster.load_recording("multikueue", "manager.json.gz")
    return cluster


@pytest.fixture(scope="module")
def worker(module_start_cluster):
    cluster = module_start_cluster()
    cluster.load_recording("multikueue", "worker.json.gz")
    return cluster


def write_read_only_kubeconfig(cluster):
    user = cluster.create_user()
    cluster.bind_shipped_roles(user, "read")
    return cluster.write_kubeconfig(user)


@pytest.fixture(scope="module")
def arguments(manager, worker):
    """The worker "ap-south" is behind a closed port, and must delay nothing."""
    closed = manager.write_kubeconfig("outsider", server=f"https://127.0.0.1:{find_free_port()}")
    return [
        *("--kubeconfig", write_read_only_kubeconfig(manager)),
        *("--worker", f"ap-east={write_read_only_kubeconfig(worker)}"),
        *("--worker", f"ap-south={closed}"),
    ]


@pytest.fixture(scope="module")
def dashboard(module_serve, arguments):
    server = module_serve(*arguments, "--read-only", env={"KUEUEUI_CLUSTER_NAME": "headquarters"})
    wait_for_causes(server, "weather-dev", "render-unet", ("worker-namespace-missing", "ap-east"))
    return server


def get_job(dashboard, namespace, name, **options):
    return dashboard.get(f"/api/v1/jobs/{namespace}/job/{name}", **options).json()


def list_causes(job):
    return [(cause["code"], cause["cluster"]) for cause in job["causes"]]


def wait_for_causes(dashboard, namespace, name, *causes, timeout=30):
    wait_until(lambda: list_causes(get_job(dashboard, namespace, name)) == list(causes), timeout)


def list_clusters(dashboard, **options):
    return {item["name"]: item for item in dashboard.get("/api/v1/clusters", **options).json()["results"]}


def test_stored_verdicts_equal_those_of_explain(dashboard, arguments, tmp_path):
    def summarize_jobs(jobs):
        return {
            job["name"]: (job["state"], list_causes(job), [(row["cluster"], row["position"]) for row in job["workers"]])
            for job in jobs
        }

    result = run_kueueui("explain", "-A", "--all", "-o", "json", *arguments, home=tmp_path)
    assert 'Could not read the worker "ap-south"' in result.stderr
    stored = summarize_jobs(dashboard.get("/api/v1/jobs").json()["results"])
    assert stored == summarize_jobs(json.loads(result.stdout)["jobs"])
    expected_jobs = yaml.safe_load(get_recording_path("multikueue", "expected.yaml").read_text())["jobs"]
    assert {name: summary[:2] for name, summary in stored.items()} == {
        job["name"]: (job["state"], [(job["cause"], job["cluster"])] if job["cause"] else []) for job in expected_jobs
    }


def test_change_on_a_worker_reaches_the_verdict_and_the_timeline(dashboard, worker):
    queue = worker.build_kueue_object("ClusterQueue", "vision-infra-pool")
    worker.patch(queue, {"spec": {"stopPolicy": "Hold"}})
    wait_until(lambda: get_job(dashboard, "vision-infra", "embed-bert")["state"] == "blocked")
    summaries = [group["summary"] for group in dashboard.get("/api/v1/triage").json()["results"]]
    assert any("vision-infra-pool" in summary and 'on the worker "ap-east"' in summary for summary in summaries)
    worker.patch(queue, {"spec": {"stopPolicy": "None"}})
    wait_for_causes(dashboard, "vision-infra", "embed-bert", ("quota-in-use", "ap-east"))
    assert "cluster-queue-stopped" in dashboard.get("/api/v1/jobs/vision-infra/job/embed-bert/timeline").text


def test_clusters_report_connection_quota_risk_and_drift(dashboard):
    wait_until(lambda: (list_clusters(dashboard)["ap-south"]["details"] or {}).get("problem"))
    clusters = list_clusters(dashboard)
    assert {
        name: (item["connected"], item["data"], item["jobs"], item["jobs_at_risk"]) for name, item in clusters.items()
    } == {
        "ap-east": (True, "current", 5, 0),
        "ap-south": (False, "not-read", 1, 1),
        "us-east": (False, "not-read", 0, 0),
    }
    missing = {
        (finding["objects"][1]["kind"], finding["subject"]["namespace"]) for finding in clusters["ap-east"]["drift"]
    }
    assert missing == {("Namespace", "weather-dev"), ("LocalQueue", "climate-research"), ("PriorityClass", None)}
    [gpus] = clusters["ap-east"]["details"]["accelerators"]
    assert gpus["free"] == gpus["nominal"] - gpus["used"] > 0
    metrics = dashboard.get("/metrics").text
    assert 'kueueui_worker_jobs_at_risk{cluster="ap-south"} 1.0' in metrics
    assert f'kueueui_worker_free_accelerators{{cluster="ap-east",resource="nvidia.com/gpu"}} {gpus["free"]}' in metrics
    page = dashboard.get("/clusters/").text
    assert "Clusters · headquarters · kueueui" in page
    assert "1 at risk" in page


def test_export_has_one_row_for_each_job_and_filters_by_cluster(dashboard):
    rows = list(csv.DictReader(io.StringIO(dashboard.get("/api/v1/export?cluster=ap-south").text)))
    assert [(row["name"], row["cluster"]) for row in rows] == [("export-whisper", "ap-south")]
    assert "local-distill" not in dashboard.get("/api/v1/export?format=ndjson&deleted=include").text


def test_tenant_sees_nothing_else_on_a_worker(dashboard, manager):
    user = manager.create_user()
    manager.grant_rules(user, build_rbac_rule("list", "workloads", KUEUE_GROUP), namespace="codegen-eval")
    options = {"token": manager.tokens[user]}
    assert list_causes(get_job(dashboard, "codegen-eval", "index-xgboost", **options)) == [("quota-in-use", "ap-east")]
    paths = (
        "/",
        "/jobs/",
        "/jobs/codegen-eval/job/index-xgboost/",
        "/clusters/",
        "/api/v1/clusters",
        "/api/v1/worker-quotas",
    )
    for path in paths:
        response = dashboard.get(path, **options)
        assert response.ok
        assert not any(name in response.text for name in ("local-distill", "weather-dev", "vision-infra")), path
    workers = {name: (item["details"], item["jobs"]) for name, item in list_clusters(dashboard, **options).items()}
    assert workers == {"ap-east": (None, 0), "ap-south": (None, 0)}  # only another tenant's queue uses us-east


@pytest.mark.parametrize(
    ("namespace", "outlook"), [("weather-dev", "never"), ("vision-infra", "waits"), ("weather-prod", "starts")]
)
def test_dashboard_check_uses_the_worker(dashboard, namespace, outlook):
    manifest = build_job(pod_set=build_pod_set(spec={"restartPolicy": "Never"}), namespace=namespace)
    assert [job["outlook"] for job in dashboard.post("/api/v1/check", json=manifest).json()["jobs"]] == [outlook]


def test_live_check_reads_the_worker_in_the_jobs_namespace(arguments, tmp_path):
    manifest = build_job(pod_set=build_pod_set(spec={"restartPolicy": "Never"}), namespace="weather-dev")
    result = run_kueueui("check", "-f", "-", "-o", "json", *arguments[:4], home=tmp_path, input=json.dumps(manifest))
    assert [list_causes(job) for job in json.loads(result.stdout)["jobs"]] == [
        [("worker-namespace-missing", "ap-east")]
    ]


def test_celery_runs_a_step_for_each_worker(serve, manager, worker, postgresql, redis_server, tmp_path):
    env = {
        "DATABASE_URL": postgresql.create_database(),
        "REDIS_URL": redis_server.url,
        "KUEUEUI_SECRET_KEY": "k" * 50,
        "KUEUEUI_READ_ONLY": "true",
        "KUEUEUI_KUBECONFIG": str(manager.write_kubeconfig()),
        "KUEUEUI_WORKERS": f"ap-east={worker.write_kubeconfig()}",
    }
    server = serve(env=env, ready=False)
    server.wait_until(lambda: server.get("/healthz").ok)
    command = [SCRIPTS_DIRECTORY / "celery", "-A", "kueueui.drivers.celery"]
    environment = build_product_environment(tmp_path, env)
    with ExitStack() as stack:
        for role in ("worker", "beat"):
            stack.callback(Process([*command, role], tmp_path / f"{role}.log", env=environment).stop)
        server.wait_until_ready()
        wait_for_causes(server, "speech-dev", "train-t5", ("image-pull-failing", "ap-east"), timeout=60)
