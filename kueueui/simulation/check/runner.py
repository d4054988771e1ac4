"""Runs the pre-submission check: validates the manifests, applies them to a Sandbox and builds the result.

Configuration objects (queues, priority classes and so on) are applied first, and Kueue's response is simulated to a
steady state. Jobs are then submitted in input order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec.structs import astuple, replace

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.findings import build_catalog
from kueueui.diagnosis.render.redaction import redact_queue_suggestion
from kueueui.diagnosis.rules.unapplied_config import build_unapplied_config_cause
from kueueui.formatting import format_count
from kueueui.records.base import Record
from kueueui.records.check_result import CheckResult, RejectedObject, Trial
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queues import LocalQueue
from kueueui.records.verdict import Finding
from kueueui.simulation.check.api_versions import check_api_versions
from kueueui.simulation.check.config_manifests import resolve_config_manifests
from kueueui.simulation.check.defaulting import is_submission
from kueueui.simulation.check.messages import mark_unapplied_config
from kueueui.simulation.check.node_matching import has_nodes
from kueueui.simulation.check.report import ChangeReport
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.check.submission import JobSubmitter
from kueueui.simulation.check.validation import validate_manifests
from kueueui.simulation.check.what_if import WhatIf
from kueueui.simulation.check.workers import offer_to_workers

MAX_CHANGES = 1000
SAMPLE_SIZE = 100  # of the changes, if there are more: each takes 8 KB, and the list is incomplete anyway
# Entries of `CheckResult.not_checked`.
ADMISSION_NOT_CHECKED = "admission policies, and webhooks other than Kueue's"
_NODES_NOT_CHECKED = "whether any node matches, since no Nodes were read"
_PREEMPTIONS_NOT_CHECKED = "preemptions by the later pending jobs of a cohort tree that is too large to simulate whole"
_TIMING_NOT_CHECKED = "whether the outcome depends on timing within Kueue, since the simulation is too large to repeat"
_STARTUP_NOT_CHECKED = "free space on nodes, images, volumes and Secrets"


def run_check(
    engine: Engine,
    records: Iterable[Record],
    manifests: Sequence[Record],
    is_visible: Callable[[str], bool] = lambda namespace: True,
    attach_estimate: Callable[[JobDiagnosis, Trial], Trial] = lambda diagnosis, result: result,
) -> CheckResult:
    """Call `run_sandbox_check` on an `engine` that was built from `records`, and so has every job's records."""
    return run_sandbox_check(Sandbox(engine, records), manifests, is_visible, attach_estimate)


def run_sandbox_check(
    sandbox: Sandbox,
    manifests: Sequence[Record],
    is_visible: Callable[[str], bool] = lambda namespace: True,
    attach_estimate: Callable[[JobDiagnosis, Trial], Trial] = lambda diagnosis, result: result,
) -> CheckResult:
    """Predict the effect of applying `manifests`. Mutates `sandbox`, which the caller must then discard.

    Jobs in a namespace for which `is_visible` is false are never named in the result. Unless it is true for "", the
    cluster scope, only the ClusterQueues that visible LocalQueues point to are named. Raises InvalidCheck.
    """
    validate_manifests(manifests)
    manifests, rejected, versions_not_checked = check_api_versions(sandbox.store, manifests)
    local_queues = sandbox.store.list_in_all_namespaces(LocalQueue)
    reachable_queues = {queue.cluster_queue for queue in local_queues if is_visible(queue.namespace)}

    def can_open_queue(name: str) -> bool:
        return is_visible("") or name in reachable_queues

    result = CheckResult(datetime.fromtimestamp(sandbox.engine.now, UTC))
    if config := [manifest for manifest in manifests if not is_submission(manifest)]:
        result = _apply_config(sandbox, config, result, is_visible, can_open_queue)
    submitter = JobSubmitter(sandbox, is_visible, can_open_queue)
    trials = offer_to_workers(sandbox, submitter.submit_jobs(list(filter(is_submission, manifests))))
    trials = [(key, mark_unapplied_config(sandbox.store, trial)) for key, trial in trials]
    diagnoses = sandbox.engine.diagnoses
    jobs = tuple(
        attach_estimate(diagnoses[key], trial) if key and diagnoses[key].phase == "queued" else trial
        for key, trial in trials
    )
    failures = result.failures
    if blocked_count := sum(job.state == "blocked" for job in jobs):
        failures += (f"{format_count(blocked_count, 'job')} of the input would never start.",)
    if looping_count := sum(note.code == "preemption-loop" for job in jobs for note in job.notes):
        failures += (f"{format_count(looping_count, 'job')} of the input would be in a preemption loop.",)
    not_checked = [*result.not_checked, *versions_not_checked, ADMISSION_NOT_CHECKED]
    if not submitter.is_complete:
        not_checked.insert(0, _PREEMPTIONS_NOT_CHECKED)
    if any(job.outlook in ("starts", "waits") for job in jobs):
        not_checked += [] if has_nodes(sandbox.store) else [_NODES_NOT_CHECKED]
        not_checked.append(_STARTUP_NOT_CHECKED)
    if rejected:
        failures += (f"{format_count(len(rejected), 'object')} of the input would be rejected for the apiVersion.",)
    return replace(
        result,
        jobs=jobs,
        rejected=tuple(rejected),
        failures=failures,
        not_checked=() if failures else tuple(not_checked),
    )


def add_input_results(result: CheckResult, skipped: Sequence[str], rejected: Sequence[RejectedObject]) -> CheckResult:
    """Add the objects of the input that were not simulated."""
    failures = result.failures
    if rejected_count := len({(item.kind, item.namespace, item.name) for item in rejected}):
        failures += (f"{format_count(rejected_count, 'object')} of the input would be rejected.",)
    return replace(
        result, skipped=(*skipped, *result.skipped), rejected=(*rejected, *result.rejected), failures=failures
    )


def _apply_config(
    sandbox: Sandbox,
    manifests: Sequence[Record],
    result: CheckResult,
    is_visible: Callable[[str], bool],
    can_open_queue: Callable[[str], bool],
) -> CheckResult:
    """Apply configuration objects, and return `result` with their effects."""

    def is_finding_visible(finding: Finding) -> bool:
        subject = finding.subject
        return can_open_queue(subject.name) if subject.kind == "ClusterQueue" else is_visible(subject.namespace or "")

    def list_visible_findings(*extra_findings: Finding) -> list[Finding]:
        findings = filter(is_finding_visible, (*build_catalog(engine.store).findings, *extra_findings))
        return list(findings if is_visible("") else map(redact_queue_suggestion, findings))

    engine = sandbox.engine
    findings_before = list_visible_findings()
    what_if = WhatIf(sandbox)
    changed, deleted, deletion_findings = resolve_config_manifests(engine, manifests)
    what_if.apply_changes(changed, deleted)
    findings_after = list_visible_findings(*deletion_findings)
    new_findings = _subtract_findings(findings_after, findings_before)

    report = ChangeReport(what_if, is_visible)
    changed_count = len(report.filter_visible(report.changed))
    shown_jobs = report.list_most_severe_changes(SAMPLE_SIZE if changed_count > MAX_CHANGES else MAX_CHANGES)
    looping_jobs = [engine.diagnoses[key] for key in what_if.scheduler_run.looping_keys]
    failure_counts = {
        ("running job", "would stop"): len(report.stopped),
        ("running job", "would be evicted and restart"): len(report.restarted),
        ("running job", "could be evicted, depending on timing within Kueue"): sum(
            outcomes[0] == "runs" for outcomes in (what_if.timing_outcomes or {}).values()
        ),
        ("existing job", "would be blocked"): len(report.newly_blocked),
        ("job", "would be in a preemption loop"): len(looping_jobs),
        ("configuration fault", "would appear"): len(new_findings),
    }
    return replace(
        result,
        changed=tuple(report.build_changes([job.key for job in shown_jobs])),
        changed_count=changed_count,
        would_start=tuple(job.ref for job in report.filter_visible(report.started)),
        would_stop=report.list_evicted_jobs(report.stopped),
        would_restart=report.list_evicted_jobs(report.restarted),
        preemption_loop=tuple(sorted((job.ref for job in report.filter_visible(looping_jobs)), key=astuple)),
        timing_dependent=report.list_timing_dependent_jobs(),
        not_checked=(_TIMING_NOT_CHECKED,) if what_if.timing_outcomes is None else (),
        new_findings=new_findings,
        cleared_findings=_subtract_findings(findings_before, findings_after),
        is_complete=what_if.scheduler_run.is_complete,
        uncertainties=tuple(_iter_uncertainties(what_if, can_open_queue)),
        quota_changes=tuple(report.iter_quota_changes(can_open_queue)),
        failures=tuple(
            f"{format_count(count, noun)} {predicate}." for (noun, predicate), count in failure_counts.items() if count
        ),
    )


def _iter_uncertainties(what_if: WhatIf, can_open_queue: Callable[[str], bool]) -> Iterator[str]:
    store, states_before = what_if.engine.store, what_if.state_before.queues
    if edited_at := store.unapplied_config_edited_at:
        yield build_unapplied_config_cause(store, edited_at, "").message
    for name, state in sorted(what_if.engine.shared_state.queues.items()):
        if not can_open_queue(name):
            continue
        before = states_before.get(name)
        faults_before = before.faults if before else ()
        yield from (fault.message for fault in state.faults if fault.code == "unknown" and fault not in faults_before)
        if (
            before
            and before.queue.usage_based_order != state.queue.usage_based_order
            and store.config.admission_fair_sharing
        ):
            yield (
                f'Kueue keeps the present order of the ClusterQueue "{name}" until it restarts, since it reads '
                "admissionScope only when it loads a queue."
            )


def _subtract_findings(findings: Sequence[Finding], others: Sequence[Finding]) -> tuple[Finding, ...]:
    """Findings are compared without their messages, which quote quotas and suggest names."""
    known = {(finding.code, finding.subject, finding.objects[:1]) for finding in others}
    return tuple(finding for finding in findings if (finding.code, finding.subject, finding.objects[:1]) not in known)
