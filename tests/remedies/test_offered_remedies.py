"""Which remedies a verdict offers. test_under_kueue.py checks that Kueue behaves as these tests assume."""

import json

import pytest

from kueueui.cli.main import main
from kueueui.diagnosis.render.suggestions import find_close_match
from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_engine,
    build_installation,
    build_job,
    build_local_queue,
    build_object,
    build_pod,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_verdict_text,
)

QUEUE_LABEL, PRIORITY_LABEL = KUEUE_PREFIX + "queue-name", KUEUE_PREFIX + "priority-class"
EVICTED_STATUS = {"conditions": [build_condition("Evicted", reason="ClusterQueueStopped")]}
IDLE_QUEUE = [build_cluster_queue("spare"), build_local_queue("idle", "spare")]


def list_commands(verdict):
    return [remedy.command for cause in verdict.causes for remedy in cause.remedies if remedy.command]


def build_classes(*names):
    return [build_object("WorkloadPriorityClass", name, value=1) for name in names]


def build_deployment_pod(name="serve-5d8f-x", template_hash="5d8f", queue="batch", labels=None, **requests):
    owner = build_object("ReplicaSet", "serve-5d8f", "team", version="apps/v1")
    labels = {QUEUE_LABEL: queue, "pod-template-hash": template_hash} | (labels or {})
    spec = {"schedulingGates": [{"name": KUEUE_PREFIX + "admission"}]}
    return build_pod(name, owner, spec, labels=labels, **requests)


def build_cron_job(labels, template_labels):
    template = {"metadata": {"labels": template_labels}, "spec": {"template": build_pod_set()["template"]}}
    return build_object("CronJob", "nightly", "team", labels=labels, spec={"jobTemplate": template})


@pytest.mark.parametrize(
    ("completions", "annotations", "is_offered"),
    [(5, {}, True), (30, {}, True), (None, {}, False), (5, {"job-completions-equal-parallelism": "true"}, False)],
)
def test_lower_parallelism_is_offered_only_if_every_pod_still_runs(completions, annotations, is_offered):
    annotations = {KUEUE_PREFIX + key: value for key, value in annotations.items()}
    job = build_job(pod_set=build_pod_set(5, cpu=3), annotations=annotations)
    job["spec"] |= {"completions": completions} if completions else {}
    verdict = diagnose_objects(job)
    assert_verdict(verdict, "blocked", "exceeds-max-quota")
    assert ('{"spec":{"parallelism":2}}' in get_verdict_text(verdict)) == is_offered


def test_lower_parallelism_accounts_for_reclaimable_pods():
    pod_set = build_pod_set(6, cpu=4)
    job = build_job(pod_set=pod_set)
    job["spec"]["completions"] = 6
    workload = build_workload("w", pod_set, owner=job, status={"reclaimablePods": [{"name": "main", "count": 3}]})
    assert_verdict(diagnose_objects(job, workload), "blocked", "exceeds-max-quota", '{"parallelism":2}')


@pytest.mark.parametrize(
    ("name", "existing_name", "is_typo"),
    [
        ("team-b-high", "team-a-high", False),
        ("team-ml-high", "team-ai-high", False),
        ("tier-3", "tier-1", False),
        ("tier10", "tier1", False),
        ("gpu-h100", "gpu-a100", False),
        ("team-a-hihg", "team-a-high", True),
        ("teir-1", "tier-1", True),
        ("Tier_1", "tier-1", True),
        ("prio-lo", "prio-low", True),
    ],
)
def test_sibling_name_is_not_a_typo(name, existing_name, is_typo):
    assert find_close_match(name, [existing_name]) == (existing_name if is_typo else None)


@pytest.mark.parametrize(
    ("name", "who", "actions"),
    [
        ("team-b-high", "admin", ["create-priority-class"]),
        ("team-a-hihg", "submitter", ["change-priority-class", "create-priority-class"]),
    ],
)
def test_creating_the_missing_class_is_always_offered(name, who, actions):
    [cause] = diagnose_objects(build_job(labels={PRIORITY_LABEL: name}), *build_classes("team-a-high")).causes
    assert (cause.who, [remedy.action.name for remedy in cause.remedies if remedy.action]) == (who, actions)


def test_creating_the_missing_queue_is_offered_after_the_close_match():
    [cause] = diagnose_objects(build_job(queue="btach", age=1)).causes
    assert [remedy.action.name for remedy in cause.remedies] == ["change-queue", "create-local-queue"]


@pytest.mark.parametrize(
    ("version", "is_blocked"),
    [("0.14.8", False), ("0.17.8", True), ("0.18.5", False), ("0.19.0", True), ("0.19.2", False)],
)
def test_missing_class_added_to_a_queued_job_blocks_it_only_in_some_releases(version, is_blocked):
    job = build_job(labels={PRIORITY_LABEL: "missing"})
    verdict = diagnose_objects(job, build_workload("w", owner=job), build_installation(version))
    if is_blocked:
        assert_verdict(verdict, "blocked", "workload-priority-class-missing")
    else:
        assert_verdict(verdict, "waiting", "awaiting-kueue", "does not exist, so the job keeps the priority 0")


def test_message_lists_every_class_of_a_short_list():
    names = ["alpha", "beta", "delta", "gamma", "kappa", "omega", "zeta-high"]
    [cause] = diagnose_objects(build_job(labels={PRIORITY_LABEL: "high"}), *build_classes(*names)).causes
    assert [name for name in names if f'"{name}"' not in cause.message] == []


def test_long_list_keeps_the_most_similar_classes_and_offers_the_rest():
    classes = build_classes("zeta-high", *(f"batch-{number}" for number in range(24)))
    verdict = diagnose_objects(build_job(labels={PRIORITY_LABEL: "high"}), *classes)
    assert_verdict(verdict, "blocked", "workload-priority-class-missing", 'use "zeta-high"', "or 5 more")
    assert "kubectl get workloadpriorityclass" in list_commands(verdict)


@pytest.mark.parametrize("queue", ["research", "btach", "pool", None])
def test_only_queues_that_could_admit_the_job_are_offered(queue):
    queues = [
        build_cluster_queue("large", build_resource_group(standard={"cpu": 64})),
        build_cluster_queue("closed", build_resource_group(standard={"cpu": 64}), namespaceSelector=None),
        build_local_queue("a-closed", "closed"),
        build_local_queue("b-dangling", "missing"),
        build_local_queue("c-stopped", "large", stopPolicy="Hold"),
    ]
    job = build_job(pod_set=build_pod_set(cpu=16), queue=queue, age=1)
    [cause] = diagnose_objects(job, *queues, build_local_queue("wide", "large")).causes
    actions = [remedy.action for remedy in cause.remedies if remedy.action]
    assert [action.parameters["queue"] for action in actions if action.name == "change-queue"] == ["wide"]
    [cause] = diagnose_objects(job, *queues).causes
    assert cause.who == "admin"
    assert "No existing queue could start this job." in cause.message


@pytest.mark.parametrize(
    ("fields", "label"),
    [({"queue": "btach"}, f'"{QUEUE_LABEL}":"batch"'), ({"labels": {PRIORITY_LABEL: "urgnet"}}, '":"urgent"')],
)
def test_deployment_is_relabelled_instead_of_its_pod(fields, label):
    verdict = diagnose_objects(build_deployment_pod(**fields), *build_classes("urgent"), name="serve-5d8f-x")
    remedy = verdict.causes[0].remedies[0]
    assert remedy.command.startswith("kubectl -n team patch deployment serve ")
    assert (remedy.command.count(label), remedy.action) == (2, None)


@pytest.mark.parametrize(
    ("fields", "ready_count", "version", "is_scaled"),
    [
        ({"queue": "btach"}, 1, "0.19.2", True),
        ({"queue": "btach"}, 0, "0.19.2", False),
        ({"labels": {PRIORITY_LABEL: "urgnet"}}, 1, "0.19.2", False),
        ({"labels": {PRIORITY_LABEL: "urgnet"}}, 1, "0.14.8", True),
    ],
)
def test_deployment_is_scaled_down_only_if_its_label_is_immutable(fields, ready_count, version, is_scaled):
    pod = build_deployment_pod(**fields)
    spec, status = {"replicas": 3, "template": build_pod_set()["template"]}, {"readyReplicas": ready_count}
    labels = pod["metadata"]["labels"]
    deployment = build_object("Deployment", "serve", "team", labels=labels, version="apps/v1", spec=spec, status=status)
    config = build_config(integrations={"frameworks": ["pod", "deployment"]})
    objects = pod, deployment, config, build_installation(version), *build_classes("urgent")
    command = diagnose_objects(*objects, name="serve-5d8f-x").causes[0].remedies[0].command
    assert "patch deployment serve" in command
    assert ("--replicas=0" in command, "--replicas=3" in command) == (is_scaled, is_scaled)


def test_unready_deployment_is_scaled_down_instead_of_deactivating_its_pod():
    pod = build_deployment_pod(labels={KUEUE_PREFIX + "managed": "true"}, cpu=1)
    pod["spec"] |= {"schedulingGates": [], "nodeName": "node"}
    pod["status"]["containerStatuses"] = [{"name": "main", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]
    workload = build_admitted_workload("w", conditions=[build_condition("Admitted")], meta={"owner": pod}, cpu=1)
    config = build_config(waitForPodsReady={"blockAdmission": True})
    verdict = diagnose_objects(pod, workload, build_workload("train"), config, name="train")
    assert list_commands(verdict) == ["kubectl -n team scale deployment serve --replicas=0"]
    assert [remedy.action for remedy in verdict.causes[0].remedies] == [None]


def test_pod_of_a_bare_replica_set_is_not_attributed_to_a_deployment():
    verdict = diagnose_objects(build_deployment_pod(template_hash="", queue="btach"), name="serve-5d8f-x")
    assert "deployment" not in get_verdict_text(verdict).lower()


def test_deployment_is_reapplied_instead_of_its_pod():
    verdict = diagnose_objects(build_deployment_pod(cpu=9), name="serve-5d8f-x")
    assert_verdict(verdict, "blocked", "exceeds-max-quota", 'Apply the Deployment "serve" again asking for at most')


def test_relabelled_evicted_job_is_still_in_its_old_queue():
    job = build_job(queue="idle")
    objects = [job, build_workload("w", owner=job, status=EVICTED_STATUS), *IDLE_QUEUE]
    verdict = diagnose_objects(*objects, build_cluster_queue(stopPolicy="HoldAndDrain"))
    assert_verdict(verdict, "blocked", "queue-change-not-applied cluster-queue-stopped", 'still in "batch"')
    assert list_commands(verdict)[0].endswith("""w --type=merge -p '{"spec":{"queueName":"idle"}}'""")
    assert_verdict(diagnose_objects(*objects), "waiting", "queue-change-not-applied")


def test_workload_is_not_moved_to_a_queue_that_cannot_admit_it():
    job = build_job(queue="missing")
    verdict = diagnose_objects(job, build_workload("w", owner=job, status=EVICTED_STATUS))
    assert list_commands(verdict) == [f"kubectl -n team label job train {QUEUE_LABEL}=batch --overwrite"]


def test_label_that_kueue_is_about_to_copy_is_not_a_cause():
    job = build_job(queue="idle")
    assert_verdict(diagnose_objects(job, build_workload("w", owner=job), *IDLE_QUEUE), "waiting", "awaiting-kueue")


def test_running_job_notes_that_its_label_names_another_queue():
    job = build_job(queue="idle", suspend=False)
    verdict = diagnose_objects(job, build_admitted_workload("w", meta={"owner": job}, cpu=1), *IDLE_QUEUE)
    assert (verdict.state, [note.code for note in verdict.notes]) == ("running", ["queue-label-ignored"])


def test_moving_an_evicted_job_changes_its_label_and_then_its_workload():
    job = build_job(queue="deleted")
    verdict = diagnose_objects(job, build_workload("w", queue="deleted", owner=job, status=EVICTED_STATUS))
    label_command, patch_command = list_commands(verdict)[0].split(" &&\n")
    assert f"label job train {QUEUE_LABEL}=batch" in label_command
    assert '{"spec":{"queueName":"batch"}}' in patch_command


@pytest.mark.parametrize("is_admitted", [False, True])
def test_job_with_parallelism_zero_is_not_running(is_admitted):
    job = build_job(pod_set=build_pod_set(0), suspend=not is_admitted)
    workload = build_admitted_workload("w", meta={"owner": job}, conditions=[build_condition("Admitted", age=900)])
    workload["spec"]["podSets"][0]["count"] = 0
    verdict = diagnose_objects(job, workload if is_admitted else build_workload("w", build_pod_set(0), owner=job))
    assert_verdict(verdict, "blocked", "scaled-to-zero", "spec.parallelism is 0", '{"parallelism":1}')


def test_resource_quota_is_raised_for_every_pod_and_limit():
    quota = build_object("ResourceQuota", "cap", "team", spec={"hard": {"cpu": "1", "pods": "2", "count/pods": "9"}})
    verdict = diagnose_objects(build_job(pod_set=build_pod_set(3, cpu=2), age=1), quota)
    assert_verdict(verdict, "blocked", "pod-creation-forbidden", '{"hard":{"cpu":"6","pods":"3"}}')


def test_verdict_reports_queue_label_outside_cron_job_template():
    cron_job = build_cron_job({QUEUE_LABEL: "batch"}, {"app": "nightly"})
    [finding] = build_engine(cron_job).build_catalog().findings
    assert (finding.code, finding.subject.name) == ("queue-label-missing", "nightly")
    assert "spec.jobTemplate.metadata.labels" in finding.message
    verdict = diagnose_objects(cron_job, build_job(queue=None, owner=cron_job))
    assert_verdict(verdict, "blocked", "queue-label-missing", "spec.jobTemplate.metadata.labels")
    assert not build_engine(build_cron_job({QUEUE_LABEL: "batch"}, {QUEUE_LABEL: "batch"})).build_catalog().findings


@pytest.mark.parametrize("command", ["explain", "check"])
def test_cli_explains_the_queue_label_on_a_cron_job(command, tmp_path, capsys):
    cron_job = build_cron_job({QUEUE_LABEL: "batch"}, {})
    (manifest := tmp_path / "manifest.json").write_text(json.dumps(cron_job))
    (dump := tmp_path / "dump.json").write_text(json.dumps([cron_job, build_cluster_queue(), build_local_queue()]))
    arguments = ["cronjob/nightly", "-n", "team"] if command == "explain" else ["-f", str(manifest)]
    main([command, *arguments, "--from", str(dump)])
    assert "spec.jobTemplate.metadata.labels" in "".join(capsys.readouterr())
