"""The text of messages. A verdict is rendered for its own namespace, so it names no other tenant's job."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.formatting import format_count, format_duration, format_list, format_quoted_list, join_sentences
from kueueui.notifications import links, targets
from kueueui.notifications.escaping import to_single_line
from kueueui.notifications.events import JobEvent
from kueueui.notifications.models import Message
from kueueui.records.snapshot import classify_outcome
from kueueui.records.verdict import Cause, Finding, Verdict
from kueueui.verdicts.queries.sweeps import SweepCounts
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import Scope

MAX_TITLE_LENGTH = 200
MAX_LINE_LENGTH = 600
MAX_FINDINGS = 3
# The predicate for one job and for several.
_PREDICATES = {
    "started": ("has started", "have started"),
    "preempted": ("was preempted", "were preempted"),
    "failed": ("has failed", "have failed"),
    "finished": ("has finished", "have finished"),
    "waiting": ("has waited more than {limit}", "have waited more than {limit}"),
}
_WARNING_EVENTS = ("preempted", "failed", "waiting")
_FAILURE_REMEDY = "Remedy: See its timeline and the logs of its pods."
_REMEDY_PREFIXES = {"admin": "Remedy, for an admin:", "submitter": "Remedy:", "nobody": "Remedy:"}


def _build_message(title: str, lines: Iterable[str], path: str, is_warning: bool) -> Message:
    body = "\n".join(to_single_line(line, MAX_LINE_LENGTH) for line in lines if line)
    return Message(title=to_single_line(title, MAX_TITLE_LENGTH), body=body, path=path, is_warning=is_warning)


def _render_verdict(event: JobEvent) -> Verdict:
    return VerdictReader(Scope({event.row.namespace: event.row.tenant})).render_jobs([event.row])[0].verdict


def _count_namespaces(events: Sequence[JobEvent]) -> int:
    return len({event.row.namespace for event in events})


def _format_subject(events: Sequence[JobEvent]) -> str:
    diagnosis = events[0].diagnosis
    if len(events) == 1:
        return f"{diagnosis.kind} {diagnosis.namespace}/{diagnosis.name}"
    namespace_count = _count_namespaces(events)
    location = diagnosis.namespace if namespace_count == 1 else format_count(namespace_count, "namespace")
    return f"{format_count(len(events), 'job')} in {location}"


def _format_job_names(events: Sequence[JobEvent]) -> str:
    has_one_namespace = _count_namespaces(events) == 1
    names = (event.row.name if has_one_namespace else f"{event.row.namespace}/{event.row.name}" for event in events)
    owners = sorted({event.row.owner for event in events} - {""})
    return join_sentences(
        len(events) > 1 and f"Jobs: {format_list(names)}.",
        owners and f"{'Owner' if len(owners) == 1 else 'Owners'}: {format_list(owners)}.",
    )


def _build_path(events: Sequence[JobEvent], **list_filters: str) -> str:
    row = events[0].row
    if len(events) == 1:
        return links.build_job_path(row)
    if row.sweep and len({targets.format_sweep_target(event.row) for event in events}) == 1:
        return links.build_sweep_path(row)
    namespace = row.namespace if _count_namespaces(events) == 1 else ""
    return links.build_job_list_path(namespace=namespace, **list_filters)


def _describe_cause(cause: Cause, prefix: str) -> list[str]:
    remedy = cause.remedies and f"{_REMEDY_PREFIXES[cause.who]} {' '.join(each.text for each in cause.remedies[:2])}"
    return [prefix + cause.message, remedy or ""]


def _describe_first_job(events: Sequence[JobEvent], is_named: bool) -> list[str]:
    """Return the lines that explain the event of the first job. If `is_named`, they start with its name."""
    event = events[0]
    prefix = f"{event.row.name}: " if is_named else ""
    if event.type == "finished":
        counts = Counter(str(classify_outcome(each.diagnosis.outcome)) for each in events)
        return [f"Outcome: {SweepCounts(**counts).summary}."]
    if event.type == "started":
        queue_text = f"Queue: {event.row.local_queue}." if event.row.local_queue else "It runs without Kueue."
        return [join_sentences(queue_text, event.row.cluster and f"Worker: {event.row.cluster}.")]
    verdict = _render_verdict(event)
    if event.type == "failed":
        return [prefix + verdict.summary, _FAILURE_REMEDY]
    if event.type == "preempted":
        notes = (note.message for note in verdict.notes if note.code == "preempted")
        return [prefix + join_sentences(*notes, verdict.summary)]
    lines = _describe_cause(verdict.causes[0], prefix) if verdict.causes else [prefix + verdict.summary]
    other_text = _describe_other_blockers(verdict.causes)
    return [*lines, other_text and prefix + other_text]


def _describe_other_blockers(causes: Sequence[Cause]) -> str:
    """Describe the blocking causes after the first. Those on another MultiKueue worker are alternatives to it."""
    clusters = [cause.cluster for cause in causes[1:] if cause.blocks]
    first_cluster = causes[0].cluster if causes else None
    other_workers = [name for name in clusters if name and first_cluster and name != first_cluster]
    other_count, names = len(clusters) - len(other_workers), list(dict.fromkeys(other_workers))
    return join_sentences(
        other_count and f"It has {format_count(other_count, 'other blocking cause')}.",
        names and f"It is also blocked on the worker{'s' * (len(names) > 1)} {format_quoted_list(names)}.",
        names and "A fix on any one worker is enough.",
    )


def describe_blocked_jobs(events: Sequence[JobEvent]) -> Message:
    """Describe jobs that have the same first cause and culprit."""
    row, is_plural = events[0].row, len(events) > 1
    cause_title = CAUSE_REGISTRY[row.cause].title if row.cause in CAUSE_REGISTRY else row.cause
    title = f"{_format_subject(events)} {'are' if is_plural else 'is'} blocked: {cause_title}"
    path = _build_path(events, state="blocked", first_cause=row.cause, culprit=row.culprit or "none")
    return _build_message(title, [*_describe_first_job(events, is_plural), _format_job_names(events)], path, True)


def _format_predicate(events: Sequence[JobEvent]) -> str:
    event = events[0]
    return _PREDICATES[event.type][len(events) > 1].format(limit=format_duration(event.recipient.wait_limit))


def describe_jobs(events: Sequence[JobEvent]) -> Message:
    """Describe events of one type, other than "blocked", in one namespace."""
    title = f"{_format_subject(events)} {_format_predicate(events)}"
    lines = [*_describe_first_job(events, len(events) > 1), _format_job_names(events)]
    return _build_message(title, lines, _build_path(events, sort="-created"), events[0].type in _WARNING_EVENTS)


def describe_sweep(events: Sequence[JobEvent], counts: SweepCounts) -> Message:
    """Describe the first events of one type in a run of a sweep, or the end of the run."""
    event_type, row = events[0].type, events[0].row
    sweep = f"{row.namespace}/{row.sweep}"
    progress = join_sentences(
        f"Of {format_count(counts.job_count, 'job')}: {counts.summary}.", row.owner and f"Owner: {row.owner}."
    )
    path = links.build_sweep_path(row)
    if event_type in ("started", "finished"):
        title = f"Sweep {sweep} {'has begun' if event_type == 'started' else 'is done'}"
        return _build_message(title, [progress], path, is_warning=counts.failed > 0)
    title = f"{format_count(len(events), 'job')} of the sweep {sweep} {_format_predicate(events)}"
    return _build_message(title, [*_describe_first_job(events, is_named=True), progress], path, is_warning=True)


def describe_findings(findings: Sequence[Finding]) -> Message:
    lines = []
    for finding in findings[:MAX_FINDINGS]:
        lines += [finding.message, f"Remedy: {finding.remedies[0].text}" if finding.remedies else ""]
    omitted_count = len(findings) - MAX_FINDINGS
    lines.append(f"And {omitted_count:,} more." if omitted_count > 0 else "")
    return _build_message(f"{format_count(len(findings), 'new fault')} in the cluster's setup", lines, "/", True)
