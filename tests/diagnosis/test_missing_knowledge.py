"""Files that lack something, jobs that Kueue skips, and the choice among flavors that are ruled out."""

import json

import pytest

from kueueui.cluster.files import read_snapshot
from kueueui.diagnosis.engine import diagnose_snapshot
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_event,
    build_flavor,
    build_installation,
    build_job,
    build_local_queue,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_verdict_text,
)
from tests.diagnosis.admitted_jobs import assert_cause, build_admitted_job
from tests.diagnosis.pending_jobs import build_refused_workload

QUEUE_LABELS = {KUEUE_PREFIX + "queue-name": "batch"}
GATED_SPEC = {"schedulingGates": [{"name": KUEUE_PREFIX + "admission"}]}
BASE_OBJECTS = [build_object("Namespace", "team"), build_flavor("standard"), build_local_queue(), build_config()]


def diagnose_documents(tmp_path, *documents):
    path = tmp_path / "dump.jsonl"
    path.write_text("\n".join(map(json.dumps, documents)))
    return next(verdict for verdict in diagnose_snapshot(read_snapshot([path], NOW)).iter_verdicts())


def build_page(kind, *items, token=""):
    return {"apiVersion": items[0]["apiVersion"], "kind": kind, "metadata": {"continue": token}, "items": items}


def test_limit_range_that_kueue_quotes_is_not_taken_to_be_absent(tmp_path):
    reason = "requests must not be above the limitRange max"
    workload = build_refused_workload(
        f'resources didn\'t satisfy LimitRange constraints: Invalid value: ["cpu"]: {reason}', age=1
    )
    verdict = diagnose_documents(tmp_path, *BASE_OBJECTS, build_cluster_queue(), workload)
    assert_verdict(verdict, "blocked", "limit-range-violated", reason)


def test_cohort_that_kueue_implies_is_not_taken_to_be_absent(tmp_path):
    workload = build_refused_workload("insufficient unused quota for cpu in flavor standard", age=1, cpu=9)
    verdict = diagnose_documents(tmp_path, *BASE_OBJECTS, build_cluster_queue(cohortName="org"), workload)
    assert_verdict(verdict, "waiting", "quota-in-use", "Cohorts")


@pytest.mark.parametrize("list_kind", ["List", "WorkloadPriorityClassList"])
@pytest.mark.parametrize(("tokens", "code"), [(["next"], "unknown"), (["next", ""], "workload-priority-class-missing")])
def test_list_without_its_last_page_proves_no_absence(tmp_path, list_kind, tokens, code):
    pages = [build_page(list_kind, build_object("WorkloadPriorityClass", f"x{token}"), token=token) for token in tokens]
    job = build_job(labels={KUEUE_PREFIX + "priority-class": "urgent"})
    verdict = diagnose_documents(tmp_path, *BASE_OBJECTS, build_cluster_queue(), *pages, job)
    assert verdict.causes[0].code == code


def test_unread_flavor_is_not_missing_because_its_name_is_a_prefix():
    active = build_condition("Active", False, "FlavorNotFound", "references missing ResourceFlavor(s): a100-80gb.")
    group = build_resource_group(**{"a100": {"cpu": 8}, "a100-80gb": {"cpu": 8}})
    queue = build_cluster_queue("pool", group, status={"conditions": [active]})
    verdict = diagnose_objects(build_workload(), queue, unread={"ResourceFlavor": "forbidden"})
    assert [cause.culprit.name for cause in verdict.causes] == ["a100-80gb"]


@pytest.mark.parametrize(
    ("version", "has_pod_workload", "code", "phrase"),
    [
        ("0.14.8", True, "exceeds-max-quota", "since it has made Workloads"),
        ("0.19.2", False, "exceeds-max-quota", "manage each Pod, as the configuration that its release ships"),
        ("0.14.8", False, "pods-starting", "ignore each Pod"),
    ],
)
def test_pod_integration_is_inferred_without_the_config_map(version, has_pod_workload, code, phrase):
    other_workload = build_admitted_workload("other", cpu=1, meta={"owner": build_pod("other")})
    objects = [build_pod("train", labels=QUEUE_LABELS, cpu=9), build_installation(version)]
    verdict = diagnose_objects(*objects, *[other_workload] * has_pod_workload, unread={"ConfigMap": "forbidden"})
    assert verdict.causes[0].code == code
    assert phrase in get_verdict_text(verdict)


def test_stale_lease_is_ignored_without_leader_election():
    lease = build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec={"renewTime": "2020-01-01T00:00:00Z"})
    verdict = diagnose_objects(build_workload(), lease, build_config(leaderElection={"leaderElect": False}))
    assert_verdict(verdict, "waiting", "awaiting-kueue")


def build_group_pod():
    labels = QUEUE_LABELS | {KUEUE_PREFIX + "pod-group-name": "ring"}
    return build_pod("train", spec=GATED_SPEC, labels=labels, annotations={KUEUE_PREFIX + "pod-group-total-count": "1"})


def build_recorded_job():
    """Return a job with the name and UID from which a real Kueue derived the Workload name "job-export-t5-ad9dd"."""
    job = build_job("export-t5")
    job["metadata"]["uid"] = "a13da533-e66f-4316-ab72-a8fd5d7be507"
    return job


FINISHED_STATUS = {"conditions": [build_condition("Finished", True, "Succeeded", age=600)]}
SKIPPED_CASES = {
    "ownerless Workload without a label": (
        [build_recorded_job(), build_workload("job-export-t5-ad9dd")],
        *("admin", "workload-name-taken", "Workload/job-export-t5-ad9dd"),
    ),
    "ownerless Workload that still holds quota": (
        [
            build_job(),
            build_admitted_workload("w", cpu=1, meta={"labels": {KUEUE_PREFIX + "job-uid": "Job.team.train"}}),
        ],
        *("admin", "workload-name-taken", "Workload/w"),
    ),
    "pod group named like another job's Workload": (
        [build_group_pod(), build_workload("ring", owner=build_job("zebra"))],
        *("submitter", "workload-name-taken", "Workload/ring"),
    ),
    "pod group named like a finished one": (
        [
            build_group_pod(),
            build_workload("ring", annotations={KUEUE_PREFIX + "is-group-workload": "true"}, status=FINISHED_STATUS),
        ],
        *("admin", "workload-name-taken", "Workload/ring"),
    ),
    "pod gated for a parent": (
        [
            build_pod(
                "train",
                None,
                GATED_SPEC,
                labels=QUEUE_LABELS,
                annotations={KUEUE_PREFIX + "pod-suspending-parent": "x"},
            )
        ],
        *("submitter", "gated-but-unmanaged"),
    ),
    "RayJob on an existing cluster": (
        [
            build_object(
                "RayJob",
                "train",
                "team",
                labels=QUEUE_LABELS,
                version="ray.io/v1",
                spec={"suspend": True, "clusterSelector": {"ray.io/cluster": "shared"}},
            ),
            build_config(integrations={"frameworks": ["ray.io/rayjob"]}),
        ],
        *("submitter", "gated-but-unmanaged"),
    ),
    "MPIJob of the training operator": (
        [
            build_object(
                "MPIJob",
                "train",
                "team",
                labels=QUEUE_LABELS,
                version="kubeflow.org/v1",
                spec={"runPolicy": {"suspend": True}},
            ),
            build_config(integrations={"frameworks": ["kubeflow.org/mpijob"]}),
        ],
        *("submitter", "integration-disabled"),
    ),
}


@pytest.mark.parametrize("case", SKIPPED_CASES)
def test_job_that_kueue_skips_is_blocked(case):
    objects, *expected = SKIPPED_CASES[case]
    assert_cause(diagnose_objects(*objects, name=objects[0]["metadata"]["name"]), *expected)


SPOT_TAINT = {"key": "spot", "effect": "NoSchedule"}
GPU_TAINT = {"key": "gpu", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("selector", "first", "second", "codes", "change"),
    [
        (
            {"pool": "b"},
            *(
                {"nodeLabels": {"pool": "a"}, "nodeTaints": [SPOT_TAINT]},
                {"nodeLabels": {"pool": "b"}, "nodeTaints": [GPU_TAINT]},
            ),
            *("flavor-taint-untolerated", "with a toleration for gpu:NoSchedule"),
        ),
        (
            {"pool": "b"},
            *({"nodeTaints": [SPOT_TAINT]}, {"nodeLabels": {"pool": "b"}, "nodeTaints": [GPU_TAINT]}),
            *("flavor-taint-untolerated", "with a toleration for gpu:NoSchedule"),
        ),
        (
            {"pool": "c"},
            *({"nodeLabels": {"pool": "a"}, "nodeTaints": [SPOT_TAINT]}, {"nodeLabels": {"pool": "b"}}),
            *("flavor-selector-mismatch", "with pool=b in its nodeSelector or affinity"),
        ),
        (
            {"pool": "c"},
            *[{"nodeLabels": {"pool": "a"}, "nodeTaints": [SPOT_TAINT]}] * 2,
            "flavor-taint-untolerated flavor-selector-mismatch",
            "with a toleration for spot:NoSchedule and with pool=a in its nodeSelector or affinity",
        ),
    ],
)
def test_closest_flavor_leads_and_its_remedy_is_complete(selector, first, second, codes, change):
    queue = build_cluster_queue("pool", build_resource_group(first={"cpu": 8}, second={"cpu": 8}))
    workload = build_workload("train", build_pod_set(spec={"nodeSelector": selector}))
    verdict = diagnose_objects(workload, queue, build_flavor("first", **first), build_flavor("second", **second))
    assert_verdict(verdict, "blocked", codes)
    remedies = {remedy.text for cause in verdict.causes for remedy in cause.remedies}
    assert remedies == {f"Delete the job and submit it again {change}."}


@pytest.mark.parametrize(
    ("nodes", "who", "object_names"),
    [
        (
            [build_node("a", {"rack": "r"}, cpu=1), build_node("b", {"rack": "r"}, ready=False, cpu=1)],
            "admin",
            ["Node/b"],
        ),
        ([build_node("a", cpu=8)], "admin", ["Node/a"]),
        ([build_node("a", {"rack": "r"}, spec={"unschedulable": True}, cpu=1)], "submitter", []),
    ],
)
def test_admin_must_act_if_restoring_nodes_would_place_the_pods(nodes, who, object_names):
    topology = build_object("Topology", "racks", spec={"levels": [{"nodeLabel": "rack"}]})
    workload = build_workload("train", build_pod_set(2))
    verdict = diagnose_objects(workload, topology, build_flavor("standard", topologyName="racks"), *nodes)
    assert_cause(verdict, who, "topology-no-fit", *object_names)


@pytest.mark.parametrize("unread_kind", ["ConfigMap", "Namespace"])
def test_job_without_workload_is_unknown_if_kueue_may_not_manage_it(unread_kind):
    selector = {"matchExpressions": [{"key": "kueue", "operator": "NotIn", "values": ["off"]}]}
    config = build_config(managedJobsNamespaceSelector=selector)
    verdict = diagnose_objects(config, build_job(age=120), unread={unread_kind: "the file holds none"})
    assert_verdict(verdict, "waiting", "unknown", "may not manage it")


@pytest.mark.parametrize("has_event", [False, True])
def test_starting_job_has_a_note_if_the_dump_lacks_events(tmp_path, has_event):
    job, workload = build_admitted_job(age=30)
    events = [build_event(job, "Started", "Admitted")] * has_event
    path = tmp_path / "dump.json"
    path.write_text(json.dumps([job, workload, build_pod("p", job), *events]))
    (verdict,) = diagnose_snapshot(read_snapshot([path])).iter_verdicts()
    assert ("kubectl get events" in get_verdict_text(verdict)) != has_event
