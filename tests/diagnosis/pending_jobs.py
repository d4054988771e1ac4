"""Builders for pending Workloads that Kueue has refused or preempted."""

from tests.builders import (
    build_cluster_queue,
    build_condition,
    build_config,
    build_local_queue,
    build_pod_set,
    build_workload,
)

OLD_CONFIG = build_config(age=7200)  # so that no timeout starts with Kueue's configuration
TAINT_MESSAGE = "couldn't assign flavors to pod set main: untolerated taint {spot true NoSchedule} in flavor standard"
QUEUES = [
    item
    for name in ("ads", "nlp", "vision")
    for item in (build_cluster_queue(name, cohortName="org"), build_local_queue(name, name))
]


def build_preempted_workload(name="train", queue="batch", preemptor="other", count=3, run_seconds=30, age=60):
    message = f"Preempted to accommodate a workload (UID: Workload.team.{preemptor}, JobUID: x)"
    status = {
        "conditions": [build_condition(type_, True, "Preempted", message, age) for type_ in ("Evicted", "Preempted")],
        "schedulingStats": {"evictions": [{"reason": "Preempted", "count": count}] if count else []},
        "accumulatedPastExecutionTimeSeconds": run_seconds,
    }
    return build_workload(name, queue=queue, status=status)


def build_refused_workload(message=TAINT_MESSAGE, age=600, name="train", **requests):
    conditions = [build_condition("QuotaReserved", False, "Pending", message, age)]
    return build_workload(name, build_pod_set(**requests), status={"conditions": conditions})
