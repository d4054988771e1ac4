"""Admitted jobs whose pods are not created, do not start or keep crashing."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    build_condition,
    build_config,
    build_container,
    build_event,
    build_installation,
    build_job,
    build_node,
    build_object,
    diagnose_objects,
    format_time_ago,
    get_verdict_text,
)
from tests.diagnosis.admitted_jobs import JOB, assert_cause, build_admitted_job, build_job_pod

VOLUMES = [
    {"name": "keys", "secret": {"secretName": "bucket-keys"}},
    {"name": "data", "persistentVolumeClaim": {"claimName": "corpus"}},
]
MOUNT_ERROR = 'MountVolume.SetUp failed for volume "keys" : '


def build_termination(reason="Error", exit_code=1, age=20, run_seconds=5):
    times = {"startedAt": format_time_ago(age + run_seconds), "finishedAt": format_time_ago(age)}
    return {"terminated": {"reason": reason, "exitCode": exit_code, **times}}


def build_bound_pod(state, last_state=None, restart_count=0, phase="Pending", field="containerStatuses", **options):
    container = {"name": "main", "state": state, "lastState": last_state or {}, "restartCount": restart_count}
    spec = {"nodeName": "a", "volumes": VOLUMES, "containers": [build_container(limits={"memory": "1Gi"})]}
    return build_job_pod(spec=spec, phase=phase, **{field: [container]}, **options)


def build_waiting_pod(reason, message="", **options):
    return build_bound_pod({"waiting": {"reason": reason, "message": message}}, **options)


def build_creating_pod(*events, **options):
    pod = build_waiting_pod("ContainerCreating", **options)
    return [pod, *(build_event(pod, *event) for event in events)]


def build_restarted_pod(running_seconds, restart_count=4, **termination):
    state = {"running": {"startedAt": format_time_ago(running_seconds)}}
    return build_bound_pod(state, build_termination(age=running_seconds + 10, **termination), restart_count, "Running")


def build_crashing_pod(phase="Running", field="containerStatuses", **termination):
    options = {"last_state": build_termination(**termination), "restart_count": 2, "phase": phase, "field": field}
    return build_waiting_pod("CrashLoopBackOff", **options)


def build_failed_pods(ages=(100, 50), pod_reason="", **termination):
    state = build_termination(**termination)
    return [
        build_bound_pod(state, phase="Failed", name=f"p-{index}", age=age, reason=pod_reason)
        for index, age in enumerate(ages)
    ]


def build_refusal(message):
    return [build_event(JOB, "FailedCreate", f'Error creating: pods "train-" is forbidden: {message}')]


def build_admitted_job_with_pods(pod_count, job=JOB):
    job, workload = build_admitted_job(job=job)
    workload["spec"]["podSets"][0]["count"] = pod_count
    return [job, workload]


def build_quota(used=None, **hard):
    return build_object("ResourceQuota", "limits", "team", spec={"hard": hard}, status={"used": used or {}})


CANNOT_START, CRASHING, FORBIDDEN = "container-cannot-start", "container-crashing", "pod-creation-forbidden"
# Each case has the objects, who must act, the code, a phrase of the verdict, and the objects that it must name.
CASES = {
    "missing ConfigMap, two hours on": (
        build_creating_pod(("FailedMount", f'{MOUNT_ERROR}configmap "settings" not found', 7200), age=7200),
        *("submitter", CANNOT_START, "does not exist", "ConfigMap/settings"),
    ),
    "missing Secret of a projected volume": (
        build_creating_pod(("FailedMount", f'{MOUNT_ERROR}[secret "token" not found, x]')),
        *("submitter", CANNOT_START, "does not exist", "Secret/token"),
    ),
    "missing key of a mounted Secret": (
        build_creating_pod(("FailedMount", f"{MOUNT_ERROR}references non-existent secret key: id")),
        *("submitter", CANNOT_START, "lacks a key", "Secret/bucket-keys"),
    ),
    "Secret that has been created since": (
        build_creating_pod(
            ("FailedMount", f'{MOUNT_ERROR}secret "bucket-keys" not found'),
            conditions=[build_condition("PodReadyToStartContainers")],
        ),
        *("nobody", "pods-starting", "being placed"),
    ),
    "one cache miss": (
        build_creating_pod(("FailedMount", f"{MOUNT_ERROR}failed to sync secret cache: timed out", 400)),
        *("nobody", "pods-starting", "being placed"),
    ),
    "first failure to attach": (
        build_creating_pod(("FailedAttachVolume", 'AttachVolume.Attach failed for volume "pv-1" : busy')),
        *("nobody", "pods-starting", "being placed"),
    ),
    "lasting failure to mount": (
        build_creating_pod(
            ("FailedMount", 'MountVolume.MountDevice failed for volume "pv-1" : driver name not found', 400),
            ("FailedMount", "Unable to attach or mount volumes: timed out waiting for the condition", 200),
        ),
        *("admin", CANNOT_START, "driver name not found", "PersistentVolumeClaim/corpus"),
    ),
    "no IP address": (
        build_creating_pod(("FailedCreatePodSandBox", "failed to assign an IP address to container", 400)),
        *("admin", CANNOT_START, "IP address", "Node/a"),
    ),
    "missing Secret in the environment": (
        [build_waiting_pod("CreateContainerConfigError", 'secret "api-token" not found')],
        *("submitter", CANNOT_START, "does not exist", "Secret/api-token"),
    ),
    "missing key in the environment": (
        [build_waiting_pod("CreateContainerConfigError", "couldn't find key URL in ConfigMap team/settings")],
        *("submitter", CANNOT_START, "lacks a key", "ConfigMap/settings"),
    ),
    "full disk while pulling": (
        [build_waiting_pod("ImagePullBackOff", 'Back-off pulling image "a": ErrImagePull: no space left on device')],
        *("admin", "image-pull-failing", "no space left", "Node/a"),
    ),
    "kubelet's pull rate limit": (
        [build_waiting_pod("ErrImagePull", "pull QPS exceeded", age=20)],
        *("nobody", "pods-starting", "being placed"),
    ),
    "pod that got its node after hours": (
        [
            build_job_pod(age=7200, spec={"nodeName": "a"}, conditions=[build_condition("PodScheduled", age=1)]),
            *build_admitted_job(age=7200),
        ],
        *("nobody", "pods-starting", "being placed"),
    ),
    "first failure of pods that were created a second apart": (
        [*build_failed_pods(ages=(100, 99)), *build_admitted_job_with_pods(2)],
        *("nobody", "pods-starting", "have failed"),
    ),
    "ResourceQuota refuses the operator's Service": (
        [build_quota(services=0), *build_refusal("exceeded quota: limits, requested: services=1, used: services=0")],
        *("submitter", FORBIDDEN, "services=1", "ResourceQuota/limits"),
    ),
    "missing command": (
        [build_crashing_pod(reason="StartError", exit_code=128)],
        *("submitter", CANNOT_START, "lacks the command"),
    ),
    "crash loop": ([build_crashing_pod(exit_code=2)], "submitter", CRASHING, "logs p -c main --previous"),
    "init container crash loop": (
        [build_crashing_pod("Pending", "initContainerStatuses")],
        *("submitter", CRASHING, "exit code 1"),
    ),
    "out of memory": (
        [build_crashing_pod(reason="OOMKilled", exit_code=137)],
        *("submitter", CRASHING, "at its limit of 1 GiB"),
    ),
    "service whose command ends": ([build_crashing_pod(exit_code=0)], "submitter", CRASHING, "keeps exiting"),
    "between two crashes": ([build_restarted_pod(3)], "submitter", CRASHING, "restarted 4 times"),
    "every replacement is killed": (
        build_failed_pods(reason="OOMKilled"),
        *("submitter", CRASHING, "2 pods have failed"),
    ),
    "first failure": (build_failed_pods(ages=(100,), reason="OOMKilled"), "nobody", "pods-starting", "(OOMKilled)"),
    "crash loop without a last state": (
        [build_waiting_pod("CrashLoopBackOff")],
        "submitter",
        CRASHING,
        "keeps crashing",
    ),
    "pod that was just ungated": (
        [
            build_node("a", cpu=8),
            build_job_pod(age=5, conditions=[build_condition("PodScheduled", False, "SchedulingGated")]),
        ],
        *("nobody", "pods-starting", "being placed"),
    ),
    "node rejects every pod": (
        build_failed_pods(pod_reason="UnexpectedAdmissionError"),
        *("admin", CANNOT_START, "UnexpectedAdmissionError", "Node/a"),
    ),
    "failed pod is not replaced": (build_failed_pods(ages=(590,), age=700), "nobody", "unknown", "not been replaced"),
    "no scheduler": ([build_job_pod()], "nobody", "unknown", "schedulerName", "Pod/p"),
    "Kueue's gate stays": (
        [build_job_pod(spec={"schedulingGates": [{"name": KUEUE_PREFIX + "topology"}]})],
        *("admin", "admitted-not-started", "scheduling gate", "Pod/p"),
    ),
    "still suspended": ([build_job()], "admin", "admitted-not-started", "still suspended"),
    "missing RuntimeClass": (
        build_refusal('pod rejected: RuntimeClass "kata" not found'),
        *("submitter", FORBIDDEN, "no RuntimeClass", "RuntimeClass/kata"),
    ),
    "webhook is down": (build_refusal('failed calling webhook "x": timeout'), "admin", FORBIDDEN, "does not answer"),
    "Kubeflow's pods are refused": (
        [build_event(JOB, "FailedCreatePod", "Error creating: violates PodSecurity")],
        *("submitter", FORBIDDEN, "Pod Security", "Namespace/team"),
    ),
    "operator refuses the spec": (
        [build_event(JOB, "ValidationError", "must have a Launcher", 3000)],
        *("submitter", "failed-to-start", "must have a Launcher"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_cause_is_named_with_who_must_act(case):
    objects, who, code, phrase, *object_names = CASES[case]
    verdict = diagnose_objects(*build_admitted_job(), *objects)
    assert_cause(verdict, who, code, *object_names)
    assert phrase in get_verdict_text(verdict)


@pytest.mark.parametrize(
    "pods",
    [
        [build_restarted_pod(300)],
        [build_restarted_pod(3, restart_count=1)],
        [build_restarted_pod(3, run_seconds=3000)],
        [*build_failed_pods(), build_job_pod("done", phase="Succeeded"), build_job_pod(phase="Running", age=1)],
        [*build_failed_pods(ages=(500, 450)), build_job_pod(phase="Running", age=400)],
    ],
)
def test_job_that_has_recovered_or_makes_progress_is_running(pods):
    assert diagnose_objects(*build_admitted_job(), *pods).state == "running"


def test_message_that_may_quote_the_command_is_dropped():
    verdict = diagnose_objects(
        *build_admitted_job(), build_waiting_pod("RunContainerError", 'exec: "hunter2" not found')
    )
    assert_cause(verdict, "submitter", CANNOT_START)
    assert "hunter2" not in repr(verdict)


@pytest.mark.parametrize(
    ("pod", "phrase"),
    [
        (build_waiting_pod("ContainerCreating", age=1300), "slow image pull"),
        (build_bound_pod({"running": {}}, field="initContainerStatuses", age=1300), 'init container "main"'),
    ],
)
def test_pending_pod_times_out_although_another_runs(pod, phrase):
    verdict = diagnose_objects(*build_admitted_job(age=1400), pod, build_job_pod("other", phase="Running"))
    assert_cause(verdict, "nobody", "unknown", "Pod/p")
    assert phrase in get_verdict_text(verdict)


def test_suspended_job_is_starting_for_a_minute():
    assert_cause(diagnose_objects(*build_admitted_job(job=build_job(), age=20)), "nobody", "pods-starting")


def test_ray_job_whose_status_is_validation_failed_is_blocked():
    job = build_object(
        "RayJob", "train", "team", version="ray.io/v1", status={"jobDeploymentStatus": "ValidationFailed"}
    )
    assert_cause(diagnose_objects(*build_admitted_job(job=job)), "submitter", "failed-to-start")


@pytest.mark.parametrize(
    ("reason", "version", "options", "expected"),
    [
        ("WaitForStart", "0.19.2", {}, "20 min after it was admitted"),
        ("WaitForRecovery", "0.19.2", {"recoveryTimeout": "3m"}, "3 min after they stopped being ready"),
        ("WaitForRecovery", "0.19.2", {}, "20 min after they stopped being ready"),
        ("WaitForRecovery", "0.19.2", {"recoveryTimeout": "0s"}, None),
        ("WaitForRecovery", "0.15.8", {}, None),
    ],
)
def test_eviction_ahead_uses_the_timeout_that_applies(reason, version, options, expected):
    verdict = diagnose_objects(
        *build_admitted_job(build_condition("PodsReady", False, reason)),
        *(build_crashing_pod(), build_installation(version)),
        build_config(waitForPodsReady={"timeout": "20m", **options}),
    )
    messages = [note.message for note in verdict.notes if note.code == "eviction-ahead"]
    assert [expected in message for message in messages] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("kind", "hard_cpu", "who"), [("JobSet", 6, "admin"), ("JobSet", 8, "nobody"), ("Job", 6, "nobody")]
)
def test_gang_that_exceeds_a_resource_quota_by_itself_is_blocked(kind, hard_cpu, who):
    job = JOB if kind == "Job" else build_object(kind, "train", "team", spec={})
    verdict = diagnose_objects(
        *build_admitted_job_with_pods(2, job),
        build_job_pod(job=job, spec={"nodeName": "a"}, phase="Running"),
        build_quota(used={"cpu": 5}, cpu=hard_cpu),
        build_event(job, "FailedCreate", "Error creating: exceeded quota: limits, requested: cpu=4"),
    )
    assert_cause(verdict, who, FORBIDDEN, "ResourceQuota/limits")
