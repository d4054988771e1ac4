"""Builders for an admitted job and its pods."""

from tests.builders import (
    build_admitted_workload,
    build_condition,
    build_event,
    build_job,
    build_pod,
    build_pod_set,
    format_time_ago,
)

JOB = build_job(suspend=False, pod_set=build_pod_set(cpu=4))


def build_admitted_job(*conditions, job=JOB, age=600, spec=None, **status):
    """Return `job` and its Workload, admitted `age` seconds ago with 4 CPU. `spec` extends the pod template's."""
    conditions = [build_condition("Admitted", age=age), *conditions]
    name, meta = f"job-{job['metadata']['name']}", {"owner": job, "namespace": job["metadata"]["namespace"]}
    workload = build_admitted_workload(name, cpu=4, conditions=conditions, status=status, meta=meta)
    workload["spec"]["podSets"] = [build_pod_set(spec=spec, cpu=4)]
    return [job, workload]


def build_job_pod(name="p", job=JOB, age=500, spec=None, **status):
    pod = build_pod(name, job, spec, {"phase": "Pending", **status}, job["metadata"]["namespace"], cpu=4)
    pod["metadata"]["creationTimestamp"] = format_time_ago(age)
    return pod


def build_unschedulable_pod(reasons="2 Insufficient cpu", name="p", job=JOB, age=500, **spec):
    message = f"0/2 nodes are available: {reasons}. preemption: 0/2 nodes are available: 2 Insufficient memory."
    conditions = [build_condition("PodScheduled", False, "Unschedulable", message)]
    return build_job_pod(name, job, age, spec, conditions=conditions)


def build_normal_event(involved_object, reason, message, age=10):
    return build_event(involved_object, reason, message, age) | {"type": "Normal"}


def assert_cause(verdict, who, code, *object_names):
    """Assert the verdict's only cause, and that it names each of `object_names`, given as "Kind/name"."""
    messages = [cause.message for cause in verdict.causes]
    state = "waiting" if who == "nobody" else "blocked"
    assert (verdict.state, verdict.who, [cause.code for cause in verdict.causes]) == (state, who, [code]), messages
    assert set(object_names) <= {f"{ref.kind}/{ref.name}" for ref in verdict.causes[0].objects}, messages
