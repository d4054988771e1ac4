"""Runs every remedy command of the recorded situations under a real Kueue.

A remedy uses up its situation, and each namespace holds one. So round N rebuilds the namespaces that have an Nth
remedy in a new cluster, and tries those remedies one at a time. The cohort cycle is in test_under_kueue.py, since
Kueue 0.19 hangs if one exists when it starts.
"""

import json
import re
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

import pytest
import yaml

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.findings import find_idle_holders
from kueueui.diagnosis.render.kubectl import TOUCH_ANNOTATION
from kueueui.records.verdict import Ref
from tests.harness import NEW_RELEASE, OLD_RELEASE, get_recording_path, read_items, wait_until
from tests.harness.environment import KUEUE_BIN, KUEUE_RELEASE
from tests.harness.kueue import KUEUE_NAMESPACE
from tests.remedies.live import LiveCluster, count_requested_pods, list_changed_objects
from tests.remedies.staging import add_unrecorded_objects, build_unsuspend_policy, disown_workload
from tests.stored import read_recording

RECORDINGS_BY_RELEASE = {
    NEW_RELEASE: ["defaults", "configured", "block-admission", "reported", "reported-fair"],
    OLD_RELEASE: ["old-release"],
}
READ_ONLY_COMMAND = re.compile(r"kubectl (-n \S+ )?(get|describe|edit|logs) ")
# A simulated node has no address, so a valid request for a pod's log gets as far as this error.
POD_LOGS_COMMAND, NO_KUBELET_ERROR = re.compile(r" logs \S+ -c "), "no preferred addresses found"
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")
# While a verdict has one of these, Kueue has not yet done what the diagnosis expects.
UNSETTLED_CODES = {"awaiting-kueue", "unknown"}
# A recording is rebuilt only under its own release, since other releases reach other states.
__test__ = KUEUE_RELEASE in RECORDINGS_BY_RELEASE


class Trial(NamedTuple):
    """One way to clear the cause or finding `code` of `job`."""

    job: Ref
    code: str
    objects: tuple[Ref, ...]
    commands: list[str]


def list_problems(engine):
    """Return each cause and each finding about a job, with that job."""
    causes = [
        (Ref(verdict.kind, verdict.namespace, verdict.name), cause)
        for verdict in engine.iter_verdicts()
        for cause in verdict.causes
        if cause.code != "cohort-cycle"
    ]
    return causes + [(finding.subject, finding) for finding in find_idle_holders(engine.diagnoses.values())]


def list_trials(engine):
    """Return the trials and the read-only commands by namespace. A touch completes the command before it."""
    trials, read_only_commands = defaultdict(list), defaultdict(list)
    for job, problem in list_problems(engine):
        alternatives = []
        for command in filter(None, (remedy.command for remedy in problem.remedies)):
            if READ_ONLY_COMMAND.match(command):
                read_only_commands[job.namespace].append(command)
            elif alternatives and TOUCH_ANNOTATION in command:
                alternatives[-1].append(command)
            else:
                alternatives.append([command])
        # Several jobs can have one cause with the same commands.
        known_commands = [trial.commands for trial in trials[job.namespace]]
        trials[job.namespace] += [
            Trial(job, problem.code, problem.objects, commands)
            for commands in alternatives
            if commands not in known_commands
        ]
    return trials, read_only_commands


def list_rounds():
    for name in RECORDINGS_BY_RELEASE.get(KUEUE_RELEASE, ()):
        trials = list_trials(diagnose_snapshot(read_recording(name)))[0].values() if KUEUE_BIN else [[None]]
        yield from ((name, index) for index in range(max(1, *map(len, trials))))


def read_objects_as_of_now(name):
    """Return the objects of a recording, with each timestamp shifted as if it had just been recorded."""
    recorded_at = yaml.load(get_recording_path(name, "expected.yaml").read_bytes(), yaml.CSafeLoader)["recorded_at"]
    offset = datetime.now(UTC) - datetime.fromisoformat(recorded_at)
    text = json.dumps([item for item in read_items(get_recording_path(name)) if item["kind"] != "Event"])
    return json.loads(TIMESTAMP.sub(lambda match: f"{datetime.fromisoformat(match[0]) + offset:%FT%TZ}", text))


def iter_unrestorable_objects(engine):
    """Yield the objects whose state a starting Kueue does not keep: it hangs on a cycle, and ignores a backoff."""
    for finding in engine.build_catalog().findings:
        if finding.code == "cohort-cycle":
            yield from finding.objects
    for verdict in engine.iter_verdicts():
        if any(cause.code == "requeue-backoff" for cause in verdict.causes):
            yield Ref(verdict.kind, verdict.namespace, verdict.name)
            yield Ref("Workload", verdict.namespace, verdict.workload)
        for cause in verdict.causes:
            if cause.code == "workload-name-taken":  # the name depends on the job's UID, which is new
                yield from cause.objects


def rebuild_recording(start_kueue, name, namespaces):
    items = read_objects_as_of_now(name)
    config_map = next(item for item in items if item["kind"] == "ConfigMap")
    engine = diagnose_snapshot(read_recording(name))
    omitted_refs = set(iter_unrestorable_objects(engine))
    refs = (Ref(item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"]) for item in items)
    objects = [
        item
        for item, ref in zip(items, refs, strict=True)
        if ref not in omitted_refs and ref.namespace in (None, *namespaces) and ref.name != KUEUE_NAMESPACE
    ]
    config = yaml.safe_load(next(iter(config_map["data"].values())))
    if "waitForPodsReady" in config:
        config["waitForPodsReady"]["timeout"] = "1h"  # otherwise, a situation can end before its trial
    problems = [(job, problem) for job, problem in list_problems(engine) if job.namespace in namespaces]
    objects, flags = add_unrecorded_objects(objects, problems)
    live = LiveCluster(start_kueue(config=config, objects=objects, flags=flags))
    for job, problem in problems:
        if problem.code == "workload-name-taken":
            disown_workload(live.cluster, job)
    return live


def list_related_keys(trial, objects):
    """Return the keys of the objects that `trial` may change: those that it names, their Workloads and their pods."""
    named = {(ref.kind, ref.namespace, ref.name) for ref in (trial.job, *trial.objects)}
    uids = {objects[key]["metadata"]["uid"] for key in named if key in objects}
    return named | {
        key
        for key, item in objects.items()
        if any(owner["uid"] in uids for owner in item["metadata"].get("ownerReferences", ()))
    }


def run_trial(live, recorded_trial, index, used_namespaces):
    job, namespace = recorded_trial.job, recorded_trial.job.namespace

    def find_live_trial():
        trials = list_trials(live.diagnose_namespace(namespace))[0][namespace]
        assert [(trial.job, trial.code) for trial in trials[index : index + 1]] == [(job, recorded_trial.code)]
        return trials[index]

    def is_cleared():
        problems = [problem for ref, problem in list_problems(live.diagnose_namespace(namespace)) if ref == job]
        # No operator creates the pods of other kinds.
        pod_codes = {"pods-starting"} if job.kind in ("Job", "Pod") else set()
        unexpected_codes = {trial.code, *UNSETTLED_CODES, *pod_codes}
        assert not [problem.message for problem in problems if problem.code in unexpected_codes]
        return True

    trial = wait_until(find_live_trial, interval=1)
    if trial.code == "admitted-not-started":  # its remedy applies once the refusal is fixed
        for item in build_unsuspend_policy(namespace):
            live.cluster.delete(item)
    before = live.read_objects()
    for command in trial.commands:
        live.run_command(command)
    wait_until(is_cleared, 90, interval=0.5)
    after = live.read_objects()

    related_keys = list_related_keys(trial, before)
    changed_keys = list_changed_objects(before, after)
    assert [key for key in changed_keys if key not in related_keys and key[1] not in used_namespaces] == []
    assert count_requested_pods(after) == count_requested_pods(before)
    # Another situation may need the same class to be missing.
    for key in after.keys() - before.keys():
        if key[0].endswith("PriorityClass"):
            live.cluster.delete(after[key])


@pytest.mark.parametrize(("name", "index"), list(list_rounds()))
def test_remedy_clears_its_cause_and_changes_nothing_else(start_kueue, subtests, name, index):
    trials, read_only_commands = list_trials(diagnose_snapshot(read_recording(name)))
    round_trials = [namespace_trials[index] for namespace_trials in trials.values() if len(namespace_trials) > index]
    # The first round has every namespace, as bystanders and for the read-only commands.
    namespaces = [trial.job.namespace for trial in round_trials] if index else list(trials)
    live = rebuild_recording(start_kueue, name, namespaces)
    for command in () if index else sorted({command for group in read_only_commands.values() for command in group}):
        with subtests.test(command):
            live.run_command(command, NO_KUBELET_ERROR if POD_LOGS_COMMAND.search(command) else None)
    used_namespaces = set()
    for trial in round_trials:
        with subtests.test(f"{trial.job.namespace}/{trial.job.name}: {trial.code}"):
            run_trial(live, trial, index, used_namespaces)
        used_namespaces.add(trial.job.namespace)
