"""Prints verdicts as JSON, YAML or text. Text is coloured and wrapped on a terminal, and plain in a pipe."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import batched

import msgspec
lazy from rich.console import Console
lazy from rich.segment import Segment, Segments
lazy from rich.style import Style

from kueueui.formatting import (
    capitalize_first,
    format_amount,
    format_list,
    format_object_name,
    format_resource_amount,
    join_sentences,
)
from kueueui.records.check_result import Trial
from kueueui.records.verdict import MAX_OBJECTS, Cause, QuotaRow, Ref, Verdict, WorkerVerdict
from kueueui.simulation.estimates.messages import format_estimate
from kueueui.terminal import CONTROL_CHARACTERS, escape_json_controls

_STATE_STYLES = {
    **dict.fromkeys(("blocked", "never"), "bold red"),
    **dict.fromkeys(("waiting", "waits", "unknown"), "bold yellow"),
    **dict.fromkeys(("running", "starts"), "bold green"),
    "finished": "dim",
}
_WHO_LABELS = {"submitter": "the submitter must act", "admin": "an admin must act", "nobody": "nobody needs to act"}
_MAX_TEXT_WIDTH = 110
# The causes whose namespaced objects are other jobs.
_CONTENTION_CODES = ("quota-in-use", "preemption-in-progress", "topology-no-fit", "waiting-for-pods-ready")
_MAX_LISTED_JOBS = 5
_JOBS_PER_CHUNK = 100


class VerdictList(msgspec.Struct):
    """The output of `explain`."""

    as_of: datetime
    jobs: list[Verdict]


class TextPrinter:
    """Buffers styled lines until flush() writes them to standard output."""

    def __init__(self) -> None:
        self._console = Console()
        self._segments: list[Segment] = []

    def flush(self) -> None:
        if self._console.is_terminal:
            self._console.print(Segments(self._segments), end="", crop=False)
        else:
            print("".join(segment.text for segment in self._segments), end="", flush=True)
        self._segments = []

    def write_line(self, *parts: str | tuple[str, str]) -> None:
        """Write one unwrapped line. Each of `parts` is a string or a (text, style) pair."""
        for part in parts:
            text, style = (part, "") if isinstance(part, str) else part
            self._segments.append(Segment(CONTROL_CHARACTERS.sub(" ", text), Style.parse(style) if style else None))
        self._segments.append(Segment.line())

    def write_paragraph(self, text: str, prefix: str = "", style: str = "") -> None:
        """Write `prefix` and `text`, wrapped with a hanging indent on a terminal."""
        width = min(self._console.width, _MAX_TEXT_WIDTH) if self._console.is_terminal else len(text) + len(prefix) + 1
        wrapper = textwrap.TextWrapper(
            width,
            initial_indent=prefix,
            subsequent_indent=" " * len(prefix),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in wrapper.wrap(text):
            self.write_line((line, style))

    def write_table(self, header: Sequence[str], rows: Sequence[Sequence[str]], state_index: int | None = None) -> None:
        """Write space-aligned columns, as kubectl does, and colour the column at `state_index`.

        `awk` can parse this layout, and rich.table takes minutes to render a large cluster.
        """
        widths = [max(map(len, column)) + 3 for column in zip(header, *rows, strict=True)]
        widths[-1] = 0

        def pad_cells(row: Sequence[str]) -> list[str]:
            return [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]

        self.write_line(("".join(pad_cells(header)), "bold"))
        for row in rows:
            cells = pad_cells(row)
            if state_index is None:
                self.write_line("".join(cells))
            else:
                state_cell = cells[state_index], _STATE_STYLES[row[state_index]]
                self.write_line("".join(cells[:state_index]), state_cell, "".join(cells[state_index + 1 :]))


def print_serialized(value: object, output_format: str) -> None:
    """Print `value` as YAML or JSON. Piped JSON is a single line, so that --watch emits one line per change."""
    chunks: Iterable[bytes]
    if output_format == "yaml":
        chunks = [b"---\n", msgspec.yaml.encode(value)]
    elif isinstance(value, VerdictList) and not sys.stdout.isatty():
        chunks = _encode_verdict_list(value)
    else:
        encoded = escape_json_controls(msgspec.json.encode(value))
        chunks = [msgspec.json.format(encoded) if sys.stdout.isatty() else encoded, b"\n"]
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


def _encode_verdict_list(verdicts: VerdictList) -> Iterator[bytes]:
    """Yield one line of JSON in chunks. For a large cluster, the whole line takes hundreds of MiB."""
    yield msgspec.json.encode(VerdictList(verdicts.as_of, [])).removesuffix(b"]}")
    for index, jobs in enumerate(batched(verdicts.jobs, _JOBS_PER_CHUNK, strict=False)):
        yield (b"," if index else b"") + escape_json_controls(msgspec.json.encode(jobs))[1:-1]
    yield b"]}\n"


def print_job_table(
    printer: TextPrinter, jobs: Sequence[Verdict], now: datetime, *, with_namespace: bool, wide: bool
) -> None:
    header = ["NAMESPACE"] if with_namespace else []
    header += ["NAME", "STATE", "QUEUE", "POSITION", "AGE"]
    if wide:
        header += ["CLUSTERQUEUE", "PRIORITY", "OWNER", "WHO", "CAUSES"]
    header.append("WHY")
    rows = []
    for job in jobs:
        row = [job.namespace] if with_namespace else []
        row += [_format_name(job), job.state, job.local_queue or "-", str(job.position or "-"), _format_age(job, now)]
        if wide:
            priority = "-" if job.priority is None else str(job.priority)
            codes = ",".join(cause.code for cause in job.causes)
            row += [job.cluster_queue or "-", priority, job.owner or "-", job.who, codes or "-"]
        row.append(_format_headline(job))
        rows.append(row)
    printer.write_table(header, rows, state_index=header.index("STATE"))


def print_job_details(printer: TextPrinter, jobs: Sequence[Verdict], now: datetime) -> None:
    for index, job in enumerate(jobs):
        if index:
            printer.write_line()
        _print_job(printer, job, now)


def _print_job(printer: TextPrinter, job: Verdict, now: datetime) -> None:
    state = job.outlook if isinstance(job, Trial) else job.state
    printer.write_line((_format_name(job), "bold"), f" in {job.namespace}: ", (state, _STATE_STYLES[state]))
    printer.write_paragraph(job.summary)
    if state != "starts":
        for number, cause in enumerate(job.causes, 1):
            _print_cause(printer, number, cause)
    if job.quota:
        printer.write_line()
        header = ["FLAVOR", "RESOURCE", "REQUESTED", "AVAILABLE", "MAXIMUM"]
        printer.write_table(header, list(map(_build_quota_row, job.quota)))
    if fields := list(_iter_detail_fields(job, now)):
        printer.write_line()
    for label, text in fields:
        printer.write_paragraph(text, prefix=f"{label}:".ljust(12), style="dim" if label == "Kueue says" else "")


def _print_cause(printer: TextPrinter, number: int, cause: Cause) -> None:
    printer.write_line()
    printer.write_line(
        (f"{number}. {capitalize_first(cause.headline)}", "bold"),
        (f"  ({cause.code}; {_WHO_LABELS[cause.who]})", "dim"),
    )
    printer.write_paragraph(cause.message, prefix="   ")
    other_jobs = [ref for ref in cause.objects if ref.namespace] if cause.code in _CONTENTION_CODES else []
    if len(other_jobs) > 1:  # the message names a single job itself
        for ref in other_jobs[:_MAX_LISTED_JOBS]:
            printer.write_line(f"     {_format_ref(ref)}")
        if len(other_jobs) > _MAX_LISTED_JOBS:
            at_least = "at least " if len(cause.objects) == MAX_OBJECTS else ""
            printer.write_line(f"     and {at_least}{len(other_jobs) - _MAX_LISTED_JOBS} more; -o yaml lists them")
    for remedy in cause.remedies:
        printer.write_paragraph(remedy.text, prefix="   - ")
        if remedy.command:  # not wrapped, so that it can be pasted into a shell
            printer.write_line("       ", (remedy.command, "cyan"))


def _iter_detail_fields(job: Verdict, now: datetime) -> Iterator[tuple[str, str]]:
    """Yield the (label, text) pairs that follow a job's causes."""
    if job.local_queue:
        cluster_queue = f" (ClusterQueue {job.cluster_queue})" if job.cluster_queue else ""
        position = f", position {job.position:,}" if job.position else ""
        yield "Queue", f"{job.local_queue}{cluster_queue}{position}"
    yield from (("Worker", _format_worker(worker, now)) for worker in job.workers)
    if job.priority is not None and (job.priority or job.priority_class):
        yield "Priority", f"{job.priority:,}" + (f" ({job.priority_class})" if job.priority_class else "")
    if job.requests:
        amounts = (format_resource_amount(resource, round(value * 1000)) for resource, value in job.requests.items())
        yield "Requests", ", ".join(amounts)
    if job.state == "waiting" and job.estimate_basis:
        estimate = job.start_estimate and f"{capitalize_first(format_estimate(job.start_estimate, now.timestamp()))}."
        yield "Start", join_sentences(estimate or "", job.estimate_basis)
    if isinstance(job, Trial):
        for pod_set, flavors in job.flavors.items():
            yield "Flavor", ", ".join(flavors) + (f" for {pod_set}" if len(job.flavors) > 1 else "")
        if job.ahead:
            yield "Behind", format_list(f"{other.namespace}/{other.name}" for other in job.ahead)
        yield from (("Default", sentence) for sentence in job.defaults)
    yield from (("Preempts", _format_ref(ref)) for ref in job.preempts)
    yield from (("Ruled out", f"{rejection.flavor}: {rejection.reason}") for rejection in job.flavors_ruled_out)
    yield from (("Note", note.message) for note in job.notes)
    # An eviction puts one message in several conditions.
    labels_by_message: dict[str, list[str]] = {}
    for condition in job.kueue_says:
        if condition.message and (condition.type, condition.status) != ("PodsReady", "False"):
            label = f"{condition.type}={condition.status} ({condition.reason})"
            labels_by_message.setdefault(condition.message, []).append(label)
    yield from (("Kueue says", f"{', '.join(labels)}: {message}") for message, labels in labels_by_message.items())


def _format_worker(worker: WorkerVerdict, now: datetime) -> str:
    codes = f" ({', '.join(cause.code for cause in worker.causes)})" if worker.causes else ""
    details = (
        f"{worker.cluster}: {worker.state}{codes}",
        "" if worker.nominated else "not offered",
        f"position {worker.position:,}" if worker.position else "",
        format_estimate(worker.start_estimate, now.timestamp()) if worker.start_estimate else "",
    )
    return ", ".join(filter(None, details))


def _build_quota_row(quota: QuotaRow) -> list[str]:
    values = quota.requested, quota.available, quota.maximum
    return [quota.flavor, quota.resource, *(format_amount(quota.resource, round(value * 1000)) for value in values)]


def _format_name(job: Verdict) -> str:
    return format_object_name(job.kind, job.name)


def _format_ref(ref: Ref) -> str:
    return f"{format_object_name(ref.kind, ref.name)} in {ref.namespace}"


def _format_age(job: Verdict, now: datetime) -> str:
    if not job.created_at:
        return "-"
    seconds = max(0, int((now - job.created_at).total_seconds()))
    for unit_seconds, suffix in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds}{suffix}"
    return f"{seconds}s"


def _format_headline(job: Verdict) -> str:
    if not job.causes:
        return "-"
    other_count = len(job.causes) - 1
    return job.causes[0].headline + (f" (and {other_count} more)" if other_count else "")
