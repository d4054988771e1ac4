"""Verdicts for jobs that have no Workload yet."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_config,
    build_job,
    build_local_queue,
    build_object,
    build_pod,
    build_pod_set,
    build_workload,
    diagnose_objects,
    format_time_ago,
)

URGENT_CLASS = build_object("WorkloadPriorityClass", "urgent", value=1000)
URGENT_SPEC = {"priorityClassRef": {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "urgent"}}
GATED_SPEC = {"schedulingGates": [{"name": KUEUE_PREFIX + "admission"}]}


def build_job_with_class(name, **fields):
    return build_job(labels={KUEUE_PREFIX + "priority-class": name}, **fields)


def build_group_pod(name, size="3", queue="batch", **annotations):
    labels = {KUEUE_PREFIX + "queue-name": queue, KUEUE_PREFIX + "pod-group-name": "ring"}
    return build_pod(
        name, spec=GATED_SPEC, labels=labels, annotations={KUEUE_PREFIX + "pod-group-total-count": size, **annotations}
    )


def build_jobset(*job_names, name="train"):
    replicated_jobs = [
        {"name": job_name, "replicas": 1, "template": {"spec": {"template": build_pod_set(cpu=0)["template"]}}}
        for job_name in job_names
    ]
    return build_object(
        "JobSet",
        name,
        "team",
        labels={KUEUE_PREFIX + "queue-name": "batch"},
        spec={"suspend": True, "replicatedJobs": replicated_jobs},
    )


CASES = {
    "new job": ([build_job(age=2)], "waiting", "awaiting-kueue", "It is new"),
    "overdue job without other causes": (
        [build_job()],
        "waiting",
        "awaiting-kueue",
        "has not queued",
        "kueueui/touched",
    ),
    "missing class is reported immediately": (
        [build_job_with_class("low", age=0)],
        "blocked",
        "workload-priority-class-missing",
    ),
    "class created after the job": (
        [build_job_with_class("low"), build_object("WorkloadPriorityClass", "low", age=30, value=1)],
        "waiting",
        "awaiting-kueue",
        "exists now",
    ),
    "misspelled class name": (
        [build_job_with_class("urgnet"), URGENT_CLASS],
        "blocked",
        "workload-priority-class-missing",
        "priority-class=urgent",
    ),
    "missing workload class and pod class": (
        [build_job_with_class("low", pod_set=build_pod_set(spec={"priorityClassName": "gold"}))],
        "blocked",
        "workload-priority-class-missing priority-class-missing",
    ),
    "missing class and request above maximum quota": (
        [build_job_with_class("low", pod_set=build_pod_set(cpu=9))],
        "blocked",
        "workload-priority-class-missing exceeds-max-quota",
    ),
    "label changed to a missing class": (
        [build_job_with_class("low"), build_workload("w", owner=build_job_with_class("low"), spec=URGENT_SPEC)],
        "blocked",
        "workload-priority-class-missing",
    ),
    "misspelled label key": (
        [build_job(queue=None, labels={"kueue.k8s.io/queue-name": "batch"})],
        "blocked",
        "queue-label-missing",
        "It has the label kueue.k8s.io/queue-name",
    ),
    "queue name in an annotation": (
        [build_job(queue=None, annotations={KUEUE_PREFIX + "queue-name": "batch"})],
        "blocked",
        "queue-label-missing",
        "among its annotations",
    ),
    "default queue created after the job": (
        [build_job(queue=None), build_local_queue("default", age=5)],
        "blocked",
        "queue-label-missing",
        "came before that queue",
    ),
    "default queue in an unmanaged namespace": (
        [
            build_job(queue=None),
            build_local_queue("default"),
            build_config(managedJobsNamespaceSelector={"matchLabels": {"a": "b"}}),
        ],
        "blocked",
        "namespace-not-managed queue-label-missing",
        "only in a namespace that Kueue manages",
        "kubectl label namespace team a=b",
    ),
    "default queue with a disabled integration": (
        [build_job(queue=None), build_local_queue("default"), build_config(integrations={"frameworks": ["pod"]})],
        "blocked",
        "integration-disabled queue-label-missing",
        "no webhook",
    ),
    "unmanaged job is running": (
        [
            build_job(suspend=False, status={"active": 1, "ready": 1}),
            build_config(integrations={"frameworks": ["pod"]}),
        ],
        "running",
        "",
        "runs without Kueue",
    ),
    "prebuilt Workload owned by another job": (
        [
            build_job(labels={KUEUE_PREFIX + "prebuilt-workload-name": "prebuilt"}),
            build_workload("prebuilt", owner=build_job("other")),
        ],
        "blocked",
        "prebuilt-workload-missing",
        'belongs to the Job "other"',
    ),
    "pod group with inconsistent sizes": (
        [build_group_pod("train"), build_group_pod("x", "2")],
        "blocked",
        "pod-group-incomplete",
        "agree",
    ),
    "pod group with inconsistent queues": (
        [build_group_pod("train", "2"), build_group_pod("x", "2", "other")],
        "blocked",
        "pod-group-incomplete",
        "different queues",
    ),
    "pod group with fast admission": (
        [build_group_pod("train", "9", **{KUEUE_PREFIX + "pod-group-fast-admission": "true"})],
        "blocked",
        "exceeds-max-quota",
    ),
    "StatefulSet pod before its Workload exists": (
        [
            build_group_pod(
                "train",
                **{
                    KUEUE_PREFIX + "prebuilt-workload-name": "ring",
                    KUEUE_PREFIX + "pod-suspending-parent": "statefulset",
                },
            )
        ],
        "waiting",
        "awaiting-kueue",
    ),
    "too many pod sets": (
        [build_jobset(*(f"part-{index}" for index in range(19)))],
        "blocked",
        "workload-invalid",
        "1 to 18",
    ),
    "reserved resource name": (
        [
            build_job(
                pod_set=build_pod_set(spec={"initContainers": [{"name": "a", "resources": {"limits": {"pods": "0"}}}]})
            )
        ],
        "blocked",
        "workload-invalid",
        "spec.podSets[0].template.spec.initContainers[0].resources.limits",
    ),
    "invalid template label": (
        [build_job(pod_set=build_pod_set(metadata={"labels": {"run": "no spaces"}}))],
        "blocked",
        "workload-invalid",
        "template.metadata.labels",
    ),
    "expired Lease": (
        [
            build_job(),
            build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec={"renewTime": format_time_ago(300)}),
        ],
        "blocked",
        "kueue-not-running",
    ),
    "Lease during leader election": (
        [
            build_job(age=1),
            build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec={"renewTime": format_time_ago(20)}),
        ],
        "waiting",
        "awaiting-kueue",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_has_expected_state_causes_and_text(case):
    objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects), *expected)


@pytest.mark.parametrize(
    "job",
    [
        build_job_with_class("Low"),
        build_job_with_class("a_b"),
        build_job(pod_set=build_pod_set(spec={"priorityClassName": "system-mine"})),
    ],
)
def test_invalid_class_name_has_no_create_remedy(job):
    verdict = diagnose_objects(job)
    assert verdict.causes[0].who == "submitter"
    assert not any(remedy.command or remedy.action for remedy in verdict.causes[0].remedies)


@pytest.mark.parametrize(
    ("name", "value", "is_critical"), [("harmless", 2 * 10**9, True), ("system-critical", 5, False)]
)
def test_critical_priority_note_depends_only_on_value(name, value, is_critical):
    legacy_metadata = {"annotations": {"scheduler.alpha.kubernetes.io/critical-pod": ""}}
    job = build_job(pod_set=build_pod_set(spec={"priorityClassName": name}, metadata=legacy_metadata))
    notes = diagnose_objects(job, build_object("PriorityClass", name, value=value)).notes
    assert [note.code for note in notes] == (["critical-priority"] if is_critical else [])


def test_priority_precedence_is_label_then_pod_class_then_lowest_default():
    classes = [URGENT_CLASS, build_object("PriorityClass", "gold", value=7)]
    classes += [build_object("PriorityClass", f"default-{value}", value=value, globalDefault=True) for value in (3, 2)]
    gold_pod_set = build_pod_set(spec={"priorityClassName": "gold"})
    jobs = [build_job_with_class("urgent", pod_set=gold_pod_set), build_job(pod_set=gold_pod_set), build_job()]
    assert [diagnose_objects(job, *classes).priority for job in jobs] == [1000, 7, 2]
