"""Replays of stored history, through the background step, REST, the pages and the command line."""

import json

import pytest

from kueueui.cli.main import main
from kueueui.mirror.lease import LeaseHandle
from kueueui.records.snapshot import Coverage
from kueueui.sync import replays as replays_step
from kueueui.sync.replay import replay_history
from kueueui.verdicts.models import Replay
from kueueui.verdicts.replays import MAX_UNFINISHED
from kueueui.verdicts.store.replay_input import build_replay_input
from tests.accounts.clients import create_operator_client
from tests.api.tenants import create_tenant_client
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_flavor,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
)
from tests.harness import OPERATOR_TOKEN
from tests.harness.dashboard import run_kueueui
from tests.stored import RECORDINGS
from tests.web.helpers import get_page_text

LARGER_POOL = json.dumps(build_cluster_queue("pool", build_resource_group(standard={"cpu": 16})))


class AlwaysHeldLease(LeaseHandle):
    def verify_ownership(self):
        pass


@pytest.fixture
def client(db, settings):
    """Store an hour in which one job has held all of the quota, and another has waited."""
    settings.KUEUEUI_SOURCE = "file"
    records = build_records(
        build_admitted_workload("holder", cpu=8), build_workload("next", build_pod_set(cpu=8), age=30)
    )
    replay_history([(None, record) for record in records], Coverage(), NOW)
    return create_operator_client()


def post_replay(client, body=LARGER_POOL, period="1d"):
    return client.post(f"/api/v1/replays?period={period}", body, content_type="application/yaml")


def test_replay_runs_in_the_background_and_compares_both_setups(client):
    replay = post_replay(client).json()
    assert (replay["state"], replay["changed_objects"]) == ("queued", ["ClusterQueue/pool"])
    assert "Waiting to start" in get_page_text(client.get(f"/replays/{replay['id']}/"))
    replays_step.run_replays_step(AlwaysHeldLease("replays"))
    replay = client.get(f"/api/v1/replays/{replay['id']}").json()
    assert (replay["state"], replay["progress"]) == ("succeeded", 1)
    (pool,) = replay["result"]["queues"]
    assert [pool[name]["unstarted_count"] for name in ("recorded", "unchanged", "changed")] == [1, 1, 0]
    assert "1 to 0" in get_page_text(client.get(f"/replays/{replay['id']}/"))


def test_check_page_starts_a_replay(client):
    assert "Replay the last" in get_page_text(client.get("/check/"))
    form = {"manifest": LARGER_POOL, "period": "1d", "replay": ""}
    url = client.post("/check/", form).url
    replays_step.run_replays_step(AlwaysHeldLease("replays"))
    assert all(text in get_page_text(client.get(url)) for text in ("changes to ClusterQueue/pool", "1 to 0"))
    response = client.post("/check/", form, headers={"HX-Request": "true"})
    assert response["HX-Redirect"] == f"/replays/{Replay.objects.latest('id').id}/" != url
    assert list(Replay.objects.values_list("period_seconds", flat=True)) == [86400] * 2


def test_check_page_shows_why_a_replay_is_refused(client):
    def post_form(user=client, **fields):
        return get_page_text(user.post("/check/", {"manifest": LARGER_POOL, "replay": ""} | fields))

    assert "It cannot be replayed: a replay takes queues" in post_form(manifest=json.dumps(build_job()))
    assert "The period must be" in post_form(period="week")
    assert "Line 2:" in post_form(manifest="kind: ClusterQueue\nspec: a: b")
    tenant_page = post_form(create_tenant_client("team"))
    assert "needs the right to list Workloads" in tenant_page and "Replay the last" not in tenant_page
    assert not Replay.objects.exists()


def test_interrupted_replay_fails_after_its_last_attempt(client):
    replay_id = post_replay(client).json()["id"]
    Replay.objects.update(state="running", attempt_count=replays_step.MAX_ATTEMPTS)
    replays_step.run_replays_step(AlwaysHeldLease("replays"))
    assert "The replay failed. The replay was interrupted" in get_page_text(client.get(f"/replays/{replay_id}/"))


def test_bad_requests_are_refused(client):
    for period in ("7", "0d", "-1d", "400d", "1e3h"):
        assert post_replay(client, period=period).status_code == 400
    assert "and not a Job" in post_replay(client, json.dumps(build_job())).json()["error"]["message"]
    assert post_replay(client, "{").status_code == 400
    assert client.get(f"/api/v1/replays/{10**30}").status_code == 404
    statuses = [post_replay(client, "").status_code for _ in range(MAX_UNFINISHED + 1)]
    assert statuses == [*[200] * MAX_UNFINISHED, 429]


def test_tenant_can_neither_start_nor_read_a_replay(client):
    replay_id, tenant = post_replay(client).json()["id"], create_tenant_client("team")
    assert post_replay(tenant).status_code == 403
    assert tenant.get(f"/api/v1/replays/{replay_id}").status_code == 404
    assert tenant.get(f"/replays/{replay_id}/").status_code == 403


@pytest.mark.parametrize(("reason", "expected_span_counts"), [("Preempted", [2]), ("PodsReadyTimeout", [1, 1])])
def test_only_a_preemption_is_left_for_the_replay_to_decide(db, settings, reason, expected_span_counts):
    def build_version(reserved_age, *conditions):
        workload = build_admitted_workload("train", conditions=list(conditions), cpu=8)
        workload["status"]["conditions"][0] = build_condition("QuotaReserved", age=reserved_age)
        return build_records(workload, base=False)[0]

    settings.KUEUEUI_SOURCE = "file"
    history = [
        *((NOW - 900, record) for record in build_records()),
        (NOW - 900, build_version(900)),
        (NOW - 600, build_version(900, build_condition("Evicted", reason=reason, age=600))),
        (NOW - 300, build_version(300)),
    ]
    replay_history(history, Coverage(), NOW)
    jobs = build_replay_input([], NOW - 7200, NOW).jobs
    assert [len(job.spans) for job in jobs] == expected_span_counts
    assert [job.is_submission for job in jobs] == [True, False][: len(jobs)]
    assert all(job.pod_sets for job in jobs)


def test_unchanged_traffic_gives_each_real_median_wait(tmp_path):
    stream = RECORDINGS / "traffic/watch.jsonl.gz"
    process = run_kueueui("check", "--from", stream, "--replay", "1h", "-o", "json", home=tmp_path)
    assert process.returncode == 0, process.stderr
    queues = json.loads(process.stdout)["replay"]["queues"]
    assert len(queues) == 4
    assert max(queue["recorded"]["median_wait"] for queue in queues) > 10
    assert all(abs(queue["median_wait_error"]) <= 0.2 for queue in queues)


def test_command_waits_for_the_replay_of_a_dashboard(serve, tmp_path):
    items = [build_object("Namespace", "team"), build_flavor("standard"), build_cluster_queue(), build_local_queue()]
    items += [build_admitted_workload("holder", cpu=8), build_workload("next", build_pod_set(cpu=8), age=30)]
    (tmp_path / "cluster.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    dashboard = serve("--from", tmp_path / "cluster.json")
    arguments = ("check", "-f", "-", "--replay", "7d", "--server", dashboard.url, "-o", "markdown")
    process = run_kueueui(*arguments, home=tmp_path, env={"KUEUEUI_TOKEN": OPERATOR_TOKEN}, input=LARGER_POOL)
    assert process.returncode == 0, process.stderr
    assert all(
        text in process.stdout for text in ("1 job would start", "Replay of 2 jobs", "| 1 to 0 |", "Without any")
    )


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [(["--replay", "7d"], "needs a history"), (["--replay", "week"], "The period must")],
)
def test_command_rejects_bad_replay_options(capsys, arguments, expected_error):
    assert main(["check", *arguments]) == 2
    assert expected_error in capsys.readouterr().err
