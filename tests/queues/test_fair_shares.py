"""Fair shares on the cohort tree, on the queue pages, over REST and in the metrics."""

import json

import pytest

from kueueui.cluster.files import read_snapshot
from kueueui.records.snapshot import Coverage
from kueueui.sync.replay import replay_history
from kueueui.verdicts.queries.queues import QueueReader
from kueueui.verdicts.scope import ALL_NAMESPACES
from kueueui.verdicts.store.history_sampler import record_samples
from tests.accounts.clients import create_operator_client
from tests.api.tenants import create_tenant_client
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_config,
    build_local_queue,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    format_time_ago,
)
from tests.differential.replay import RECORDINGS_DIRECTORY, read_rounds
from tests.stored import store_snapshot
from tests.web.helpers import get_page_text, store_objects

pytestmark = pytest.mark.django_db
FAIR_CONFIG = build_config(fairSharing={"preemptionStrategies": ["LessThanOrEqualToFinalShare"]})
RECLAIM = {"preemption": {"reclaimWithinCohort": "LowerPriority"}}


@pytest.fixture(autouse=True)
def _frozen_clock(time_machine):
    time_machine.move_to(NOW, tick=False)


def get_metrics_text():
    replay_history([], Coverage(), NOW)  # marks the mirror as synced
    text = create_operator_client().get("/metrics").text
    assert "kueueui_stuck_jobs" in text
    return text


def build_team(name, gpu_quota, used=0, pending=(), weight=1, cohort="org", **spec):
    """Return a namespace and a ClusterQueue named `name`, with one holder and the `pending` GPU requests."""
    quota = build_resource_group(standard={"gpu": gpu_quota})
    objects = [
        build_object("Namespace", name),
        build_cluster_queue(name, quota, cohortName=cohort, fairSharing={"weight": str(weight)}, **spec),
        build_local_queue("batch", name, name),
    ]
    if used:
        objects.append(build_admitted_workload("holder", name, gpu=used, meta={"namespace": name}))
    for index, gpu_count in enumerate(pending):
        objects.append(build_workload(f"next-{index}", build_pod_set(gpu=gpu_count), namespace=name, age=100 - index))
    return objects


def store_contended_cohort():
    store_objects(
        FAIR_CONFIG,
        *build_team("lender", 12),
        *build_team("greedy", 4, used=12, pending=[1]),
        *build_team("modest", 4, used=8, pending=[4], weight=2, **RECLAIM),
    )


def get_fair_shares(client=None):
    results = (client or create_operator_client()).get("/api/v1/queues").json()["results"]
    return {queue["name"]: queue["fair_share"] for queue in results}


def test_rest_gives_share_standing_and_ranks():
    store_contended_cohort()
    shares = get_fair_shares()
    assert shares["pool"] is None
    assert shares["modest"] == {
        "weight": 2,
        "share": 100,
        "dominant_resource": "nvidia.com/gpu",
        "standing": "below",
        "summary": 'It gets less than its share: with its next job, its share would be 200, against 400 for "greedy".',
        "admission_rank": 1,
        "preemption_rank": None,
    }
    greedy = shares["greedy"]
    assert [greedy[key] for key in ("share", "standing", "admission_rank", "preemption_rank")] == [400, "above", 2, 1]
    assert shares["lender"]["summary"] == "It gets its share: none of its jobs waits for quota."


def test_admission_order_counts_the_waiting_job_and_skips_blocked_ones():
    store_objects(
        FAIR_CONFIG,
        *build_team("lender", 10),
        *build_team("large-job", 0, used=4, pending=[6]),
        *build_team("small-job", 0, used=6, pending=[99, 1]),
    )
    shares = get_fair_shares()
    assert [shares[name]["admission_rank"] for name in ("small-job", "large-job")] == [1, 2]
    assert shares["large-job"]["summary"].startswith("It gets its share, although a job waits")
    assert not any(share and share["preemption_rank"] for share in shares.values())


def test_queue_at_its_borrowing_limit_is_not_below_its_share():
    store_objects(
        FAIR_CONFIG,
        *build_team("lender", 10),
        *build_team("limited", (0, 2), used=2, pending=[1]),
        *build_team("other", 0, used=8),
    )
    limited = get_fair_shares()["limited"]
    assert (limited["standing"], limited["admission_rank"]) == ("fair", None)
    assert "at its maximum quota" in limited["summary"]


def test_shares_are_compared_between_sibling_cohorts():
    cohorts = [build_object("Cohort", name, spec={"parentName": "org"}) for name in ("east", "west")]
    store_objects(
        FAIR_CONFIG,
        *cohorts,
        *build_team("lender", 10),
        *build_team("east-a", 0, used=4, cohort="east"),
        *build_team("east-b", 0, used=3, cohort="east"),
        *build_team("west-a", 0, used=3, pending=[2], cohort="west", **RECLAIM),
    )
    shares = get_fair_shares()
    assert (
        'the share of the cohort "west" would be 500, against 700 for the cohort "east"' in shares["west-a"]["summary"]
    )
    assert [shares[name]["preemption_rank"] for name in ("east-a", "east-b", "west-a")] == [1, 2, None]
    results = create_operator_client().get("/api/v1/cohorts").json()["results"]
    assert {item["name"]: item["fair_share"] and item["fair_share"]["share"] for item in results} == {
        "org": None,
        "east": 700,
        "west": 300,
    }


def test_borrower_with_zero_weight_has_an_infinite_share():
    store_objects(FAIR_CONFIG, *build_team("lender", 4), *build_team("spare", 0, used=1, weight=0))
    client = create_operator_client()
    assert get_fair_shares(client)["spare"]["share"] is None
    assert "Share infinite" in get_page_text(client.get("/queues/spare/"))
    assert 'kind="ClusterQueue",name="spare"} +Inf' in get_metrics_text()


def test_pages_and_metrics_show_shares():
    store_contended_cohort()
    client = create_operator_client()
    tree = get_page_text(client.get("/queues/"))
    assert "Weight 2 Share 100 by GPU Below its share Next to get quota" in tree
    assert "Weight 1 Share 400 by GPU Above its share First to be preempted" in tree
    page = get_page_text(client.get("/queues/modest/"))
    assert "Next modest , then greedy At risk greedy" in page
    assert "Preempts to borrow Jobs of lower priority, in queues with a larger share" in page
    assert "Preempts to borrow Never" in get_page_text(client.get("/queues/greedy/"))
    assert 'kueueui_fair_share_standing{cluster_queue="modest"} -1.0' in get_metrics_text()


def test_share_history_is_sampled_and_charted():
    store_contended_cohort()
    record_samples(NOW)
    client = create_tenant_client("greedy")
    assert client.get("/api/v1/queues/greedy/history?range=hour").json()["share"][-1] == 400
    assert "Fair share 400 on average" in get_page_text(client.get("/queues/greedy/"))


def test_tenant_sees_no_other_queue_name():
    store_contended_cohort()
    client = create_tenant_client("modest")
    assert get_fair_shares(client)["modest"]["summary"].endswith("against 400 for another queue.")
    for path in ("/queues/", "/queues/modest/", "/queues/modest/batch/", "/api/v1/queues/modest", "/api/v1/cohorts"):
        response = client.get(path)
        assert response.status_code == 200
        assert "greedy" not in response.text


def test_cached_shares_and_cohorts_are_redacted_for_each_reader_and_follow_usage():
    def get_used_gpus():
        cohorts = create_operator_client().get("/api/v1/cohorts").json()["results"]
        return sum(quota["used"] for cohort in cohorts for quota in cohort["quota"])

    store_contended_cohort()
    assert get_fair_shares()["modest"]["summary"].endswith('for "greedy".')
    assert get_fair_shares(create_tenant_client("modest"))["modest"]["summary"].endswith("for another queue.")
    assert get_used_gpus() > 1
    store_objects(FAIR_CONFIG, *build_team("lender", 10), *build_team("modest", 0), *build_team("greedy", 0, used=1))
    assert (get_fair_shares()["greedy"]["share"], get_used_gpus()) == (100, 1)


def test_no_share_is_given_if_cohorts_are_unread():
    store_contended_cohort()
    replay_history([], Coverage(unread={"Cohort": "forbidden"}), NOW)
    assert not any(get_fair_shares().values())


def test_no_share_is_given_without_fair_sharing():
    store_objects(*build_team("lender", 4), *build_team("borrower", 0, used=1))
    assert not any(get_fair_shares().values())
    assert "kueueui_fair_share" not in get_metrics_text()


@pytest.mark.parametrize("release", ["v0.12.10", "v0.19.2"])
def test_shares_equal_those_that_kueue_reported(release, tmp_path):
    items = read_rounds(RECORDINGS_DIRECTORY / f"fair-sharing-{release}.jsonl.xz")[-1]["items"]
    (tmp_path / "cluster.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    store_snapshot(read_snapshot([tmp_path / "cluster.json"]))
    queues = [item for item in items if item["kind"] == "ClusterQueue"]
    expected = {item["metadata"]["name"]: item["status"]["fairSharing"]["weightedShare"] for item in queues}
    reports = QueueReader(ALL_NAMESPACES).build_cluster_queue_reports()
    actual = {report.name: report.fair_share.share for report in reports}
    assert any(actual.values())
    assert actual == {name: None if share == 2**63 - 1 else share for name, share in expected.items()}


def test_local_queues_are_ranked_by_recent_usage_over_weight():
    def build_used_queue(name, namespace, cpu, weight):
        status = {"consumedResources": {"cpu": cpu}, "lastUpdate": format_time_ago(1)}
        queue = build_local_queue(name, namespace=namespace, fairSharing={"weight": weight})
        return queue | {"status": {"fairSharing": {"admissionFairSharingStatus": status}}}

    store_objects(
        build_config(admissionFairSharing={"usageHalfLifeTime": "1h", "usageSamplingInterval": "5m"}),
        build_cluster_queue(admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"}),
        build_object("Namespace", "secret"),
        build_used_queue("batch", "team", "3", "1"),
        build_used_queue("favored", "secret", "4", "2"),
    )
    client = create_tenant_client("team")
    expected = {"weight": 1, "consumed": {"cpu": 3}, "usage": 3, "rank": 2, "queue_count": 2}
    assert client.get("/api/v1/local-queues/team/batch").json()["fair_share"] == expected
    assert "Rank 2 of 2 LocalQueues Decaying average 3 CPU" in get_page_text(client.get("/queues/team/batch/"))
    assert "favored" not in client.get("/queues/pool/").text
    page = get_page_text(create_operator_client().get("/queues/pool/"))
    assert page.index("Rank 1 of 2 Recent usage: 4 CPU") < page.index("Rank 2 of 2 Recent usage: 3 CPU")
    assert 'local_queue_rank{local_queue="favored",namespace="secret"} 1.0' in get_metrics_text()
