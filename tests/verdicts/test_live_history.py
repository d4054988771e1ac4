"""The history of jobs on a real API server, and under a real Kueue, while the dashboard is killed and restarted."""

import csv
import json
import random
import threading
import time

import pytest

from tests import builders
from tests.harness import OPERATOR_TOKEN, run_kueueui, wait_until
from tests.harness.kubelets import RUN_SECONDS_ANNOTATION
from tests.verdicts.expected_usage import compute_expected_hours, list_runs, parse_time, read_reported_hours
from tests.verdicts.lifecycle import format_time, parse_stages
from tests.verdicts.live_jobs import LiveJob, get_job_resource

QUOTA_STAGE_INDEX = 3
FAILED_STAGES = ["passed"] * 6 + ["failed"]


def read_stages(dashboard, namespace, name):
    return parse_stages(dashboard.get(f"/jobs/{namespace}/job/{name}/").text)


def assert_never_ran(stages):
    assert "stopped" in stages and "passed" not in stages[QUOTA_STAGE_INDEX:], stages


def create_event(cluster, item, reason, timestamp):
    metadata = item["metadata"]
    reference = {key: item[key] for key in ("apiVersion", "kind")}
    reference |= {key: metadata[key] for key in ("namespace", "name", "uid")}
    event = {"apiVersion": "v1", "kind": "Event", "involvedObject": reference, "type": "Normal", "reason": reason}
    event["metadata"] = {"namespace": metadata["namespace"], "name": reason.lower()}
    cluster.create(event | dict.fromkeys(("firstTimestamp", "lastTimestamp"), format_time(timestamp)))


def test_history_is_complete_after_a_restart(cluster, serve, tmp_path):
    namespace, user = cluster.create_namespace(), cluster.create_user()
    cluster.bind_shipped_roles(user, "read")
    cluster.create(
        builders.build_local_queue(namespace=namespace) | {"metadata": {"name": "batch", "namespace": namespace}}
    )
    requeued = LiveJob(cluster, namespace, "requeued")
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig(user), "--namespace", namespace, "--read-only")
    dashboard.stop()  # before the first Workload event, so that only the list's cursor is stored
    LiveJob(cluster, namespace, "first").delete()
    dashboard.start()
    dashboard.wait_until_ready()
    succeeded, preempted, pending, removed = (
        LiveJob(cluster, namespace, name) for name in ("succeeded", "preempted", "pending", "removed")
    )
    start = int(time.time()) - 600
    for job in (succeeded, preempted, removed):
        job.admit(start).save_workload()
    wait_until(lambda: get_job_resource(dashboard, namespace, "removed")["started_at"])
    removed.finish_workload(start + 36, "OwnerNotFound")
    removed.save_workload().delete()
    wait_until(lambda: get_job_resource(dashboard, namespace, "removed")["deleted_at"])

    dashboard.stop()
    unseen = LiveJob(cluster, namespace, "unseen")
    for offset in (72, 144):
        preempted.evict(start + offset, unseen).save_workload().release(start + offset).save_workload()
        preempted.admit(start + offset + 36).save_workload()
    for job in (unseen.admit(start + 108), succeeded, preempted):
        job.finish_workload(start + 360, "Failed" if job is preempted else "Succeeded")
        job.save_workload().delete()
    pending.delete()
    # It waits for 1 s, runs for 2 s, and waits for 1 s again, all before the dashboard restarts.
    wait_until(lambda: time.time() > requeued.created_at + 5)
    requeued.admit(requeued.created_at + 1).save_workload().evict(requeued.created_at + 3, unseen).save_workload()
    requeued.release(requeued.created_at + 3).save_workload().admit(requeued.created_at + 4).save_workload()
    create_event(cluster, requeued.job, "SuccessfulCreate", requeued.created_at + 1)
    create_event(cluster, requeued.workload, "QuotaReserved", requeued.created_at + 1)
    requeued.finish_workload(requeued.created_at + 5, "Succeeded")
    requeued.save_workload()
    LiveJob(cluster, namespace, "succeeded", uid="-again", cpu=1)
    dashboard.start()
    dashboard.wait_until_ready()
    for name in ("pending", "unseen", "preempted"):
        wait_until(lambda name=name: get_job_resource(dashboard, namespace, name)["deleted_at"])
    wait_until(lambda: get_job_resource(dashboard, namespace, "succeeded")["outcome"] is None)
    wait_until(lambda: get_job_resource(dashboard, namespace, "requeued")["outcome"])

    def list_timeline_codes():
        entries = get_job_resource(dashboard, namespace, "requeued", "/timeline")["results"]
        assert [entry["preemptor"]["name"] for entry in entries if entry["type"] == "preemption"] == ["unseen"]
        return [entry["code"] for entry in entries if entry["type"] in ("event", "preemption")]

    wait_until(lambda: len(list_timeline_codes()) == 3)
    assert list_timeline_codes() == ["QuotaReserved", "SuccessfulCreate", "Preempted"]
    assert get_job_resource(dashboard, namespace, "requeued")["wait_seconds"] == 2
    history = dashboard.get(f"/api/v1/local-queues/{namespace}/batch/history?range=hour").json()
    assert (history["overall_waits"]["started"], sum(history["preemptions"])) == (1 + 1 + 1 + 3 + 2, 3)
    assert read_stages(dashboard, namespace, "preempted") == FAILED_STAGES
    assert_never_ran(read_stages(dashboard, namespace, "pending"))

    rows = csv.DictReader(dashboard.get("/api/v1/export?deleted=only").content.decode("utf-8-sig").splitlines())
    rows_by_name = {row["name"]: row for row in rows}
    assert rows_by_name.pop("first")["outcome"] == "deleted"
    assert {row["name"]: (row["outcome"], row["cpus"], row["cluster_queue"]) for row in rows_by_name.values()} == {
        name: (outcome, "4.0", "pool")
        for name, outcome in {
            "succeeded": "succeeded",
            "unseen": "succeeded",
            "preempted": "failed",
            "pending": "deleted",
            "removed": "deleted",
        }.items()
    }
    old_query = f"?uid={succeeded.job['metadata']['uid']}"
    assert [get_job_resource(dashboard, namespace, "succeeded", query)["outcome"] for query in ("", old_query)] == [
        None,
        "succeeded",
    ]
    assert old_query in dashboard.get(f"/jobs/{namespace}/job/succeeded/").text
    admissions = get_job_resource(dashboard, namespace, "preempted", "/admissions")["results"]
    assert [row["preemptor"] and row["preemptor"]["name"] for row in admissions] == ["unseen", "unseen", None]
    assert read_reported_hours(dashboard, "cpu") == {namespace: pytest.approx(4 * (360 + 36 + 252 + 288 + 3) / 3600)}

    def run_usage(*arguments):
        return run_kueueui(
            "usage", "--server", dashboard.url, *arguments, home=tmp_path, env={"KUEUEUI_TOKEN": OPERATOR_TOKEN}
        )

    assert run_usage("--by", "queue").stdout.splitlines()[1].split()[:8] == [
        "pool",
        "cpu",
        "CPU-hours",
        "1",
        "1",
        "0",
        "0.122",
        "5",
    ]
    assert next(csv.DictReader(run_usage("-o", "csv", "--from", "1d").stdout.splitlines()))["hours"] == "1.043333"
    result = run_usage("--by", "team")
    assert (result.returncode, '"by" cannot be "team"' in result.stderr) == (2, True)


def test_usage_under_kueue_survives_random_kills(kueue_cluster, serve):
    cluster, rng = kueue_cluster, random.Random(5)
    namespaces = [cluster.create_namespace() for _ in range(2)]
    queue = cluster.create_queue(namespaces[0], cpu=4, preemption={"withinClusterQueue": "LowerPriority"})
    queue_name = queue["metadata"]["name"]
    cluster.create(cluster.build_kueue_object("LocalQueue", "batch", namespaces[1], spec={"clusterQueue": queue_name}))
    cluster.create(cluster.build_kueue_object("WorkloadPriorityClass", queue_name, value=100))
    collection_path = cluster.get_collection_path(cluster.api_version, "Workload")
    first_version = cluster.request("GET", collection_path)["metadata"]["resourceVersion"]
    user = cluster.create_user()
    cluster.bind_shipped_roles(user, "read")
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig(user), "--read-only")
    expected_outcomes, jobs = {(namespaces[0], "overdue"): "failed"}, {}

    overdue = jobs[namespaces[0], "overdue"] = cluster.create_job(
        namespaces[0], "overdue", cpu=2, ttlSecondsAfterFinished=1
    )
    wait_until(lambda: get_job_resource(dashboard, namespaces[0], "overdue")["state"] == "running", 60)
    cluster.patch(overdue, {"spec": {"activeDeadlineSeconds": 1}})
    wait_until(lambda: get_job_resource(dashboard, namespaces[0], "overdue")["outcome"], 60)

    def submit_jobs():
        oversized = cluster.create_job(namespaces[0], "oversized", cpu=5)
        cluster.wait_for_workload(oversized, QuotaReserved=False)
        cluster.request("DELETE", f"{cluster.get_object_path(oversized)}?propagationPolicy=Background")
        for index in range(14):
            namespace, name, is_deleted = namespaces[index % 2], f"job-{index}", index % 4 == 2
            container = {"name": "main", "image": "runner", "resources": {"requests": {"cpu": "2"}}}
            template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
            if not is_deleted:
                template["metadata"] = {"annotations": {RUN_SECONDS_ANNOTATION: str(rng.randint(3, 7))}}
            labels = {f"{builders.KUEUE_PREFIX}priority-class": queue_name} if index % 2 else {}
            job = jobs[namespace, name] = cluster.create_job(
                namespace, name, labels=labels, template=template, ttlSecondsAfterFinished=index % 3
            )
            expected_outcomes[namespace, name] = "deleted" if is_deleted else "succeeded"
            if is_deleted:
                path = f"{cluster.get_object_path(job)}?propagationPolicy={rng.choice(['Background', 'Foreground'])}"
                threading.Timer(6, cluster.request, ("DELETE", path)).start()
            time.sleep(2.5)

    submitter = threading.Thread(target=submit_jobs)
    submitter.start()
    while submitter.is_alive():
        time.sleep(rng.uniform(2, 8))
        dashboard.stop()
        time.sleep(rng.uniform(0, 6))
        dashboard.start()
        dashboard.wait_until_ready()
    wait_until(lambda: not any(cluster.list_objects(cluster.api_version, "Workload", name) for name in namespaces), 120)
    wait_until(
        lambda: all(get_job_resource(dashboard, *key)["deleted_at"] for key in expected_outcomes), 90, interval=1
    )

    query = f"watch=true&resourceVersion={first_version}&timeoutSeconds=1"
    events = [
        json.loads(line)
        for line in cluster.run_kubectl("get", "--raw", f"{collection_path}?{query}").stdout.splitlines()
    ]
    assert "Preempted" in str(events)
    expected_hours = compute_expected_hours(events, "cpu", time.time())
    reported_hours = read_reported_hours(dashboard, "cpu")
    assert {name: reported_hours[name] for name in namespaces} == pytest.approx(
        {name: expected_hours[name] for name in namespaces}, rel=0.01
    )
    runs_by_job = list_runs(events)
    history = dashboard.get(f"/api/v1/queues/{queue_name}/history?range=hour").json()
    assert history["overall_waits"]["started"] == sum(map(len, runs_by_job.values()))
    assert read_stages(dashboard, namespaces[0], "overdue") == FAILED_STAGES
    assert_never_ran(read_stages(dashboard, namespaces[0], "oversized"))
    verdict = get_job_resource(dashboard, namespaces[0], "oversized")
    assert (verdict["outcome"], verdict["requests"], verdict["cluster_queue"]) == ("deleted", {"cpu": 5}, queue_name)
    for key, outcome in expected_outcomes.items():
        verdict = get_job_resource(dashboard, *key)
        assert (verdict["outcome"], verdict["requests"], verdict["cluster_queue"]) == (
            outcome,
            {"cpu": 2},
            queue_name,
        ), key
        *earlier_runs, (started_at, released_at) = runs_by_job.get(key) or [(None, None)]
        if started_at and not released_at:
            run_seconds = sum(end - start for start, end in earlier_runs)
            expected_wait = started_at - parse_time(jobs[key]["metadata"]["creationTimestamp"]) - run_seconds
            # Kueue truncates the duration of each earlier run to seconds.
            assert verdict["wait_seconds"] == pytest.approx(expected_wait, abs=len(earlier_runs)), key
        elif not started_at:
            assert_never_ran(read_stages(dashboard, *key))
        timeline = get_job_resource(dashboard, *key, "/timeline")["results"]
        codes = [entry["code"] for entry in timeline]
        assert "SuccessfulCreate" not in codes or codes.index("QuotaReserved") < codes.index("SuccessfulCreate"), key
        assert all(entry["preemptor"] for entry in timeline if entry["type"] == "preemption"), key

    old_query = f"?uid={overdue['metadata']['uid']}"
    resubmitted = cluster.create_job(namespaces[0], "overdue")
    wait_until(lambda: get_job_resource(dashboard, namespaces[0], "overdue")["uid"] == resubmitted["metadata"]["uid"])
    assert old_query in dashboard.get(f"/jobs/{namespaces[0]}/job/overdue/").text
    assert get_job_resource(dashboard, namespaces[0], "overdue", old_query)["outcome"] == "failed"
