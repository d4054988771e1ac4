"""Prints the result of `kueueui check` as text, or as Markdown for a pull request's comment."""

import re
from collections.abc import Iterator, Sequence

from kueueui.cli import printers
from kueueui.formatting import format_count, format_object_name
from kueueui.records.check_result import INCOMPLETE_MESSAGE, Change, CheckResult
from kueueui.records.verdict import Verdict
from kueueui.simulation.check.tables import Table, build_what_if_tables
from kueueui.simulation.replay.tables import build_replay_table
from kueueui.terminal import CONTROL_CHARACTERS

_NO_CHANGE_MESSAGE = "Applying this would change no job's verdict."
_MAX_MARKDOWN_ROWS = 30  # of each table, since GitHub limits a comment to 65,536 characters
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&$!#]")


def print_text(result: CheckResult) -> None:
    printer = printers.TextPrinter()
    printers.print_job_details(printer, result.jobs, result.as_of)
    tables = _build_tables(result)
    for index, table in enumerate(tables):
        if index or result.jobs:
            printer.write_line()
        printer.write_line((f"{table.title}:", "bold"))
        printer.write_table([name.upper().replace(" ", "-") for name in table.header], table.rows)
        if table.omitted_count:
            printer.write_line(_format_omitted_rows(table))
    for line in _list_replay_remarks(result):
        printer.write_paragraph(line)
    if not (tables or result.jobs):
        printer.write_line(_NO_CHANGE_MESSAGE)
    if not result.is_complete:
        printer.write_paragraph(INCOMPLETE_MESSAGE)
    for uncertainty in result.uncertainties:
        printer.write_paragraph(uncertainty)
    if result.failures:
        printer.write_line()
        printer.write_line(("Failed: ", "bold red"), " ".join(result.failures))
    elif result.not_checked:
        printer.write_line()
        printer.write_line(_format_not_checked(result))
    printer.flush()


def print_markdown(result: CheckResult) -> None:
    print("\n\n".join(_iter_markdown_blocks(result)))


def _iter_markdown_blocks(result: CheckResult) -> Iterator[str]:
    outcome = "failed" if result.failures else "is inconclusive" if result.is_inconclusive else "passed"
    yield f"### kueueui check {outcome}"
    if result.failures:
        yield "\n".join(f"- {_escape_markdown(failure)}" for failure in result.failures)
    tables = _build_tables(result)
    if result.jobs:
        # Truncation must not hide the jobs that would never start.
        jobs = sorted(result.jobs, key=lambda job: (job.outlook != "never", job.outlook != "unknown"))
        rows = [
            [job.namespace, format_object_name(job.kind, job.name), job.outlook, _format_summary(job)] for job in jobs
        ]
        tables.insert(0, Table("Jobs of the input", ["Namespace", "Name", "Outlook", "Summary"], rows))
    for table in (table.truncate_rows(_MAX_MARKDOWN_ROWS) for table in tables):
        yield f"**{_escape_markdown(table.title)}**"
        yield "\n".join(map(_format_markdown_row, (table.header, ["---"] * len(table.header), *table.rows)))
        if table.omitted_count:
            yield _format_omitted_rows(table)
    yield from map(_escape_markdown, _list_replay_remarks(result))
    if not tables:
        yield _NO_CHANGE_MESSAGE
    if not result.is_complete:
        yield INCOMPLETE_MESSAGE
    yield from map(_escape_markdown, result.uncertainties)
    if result.not_checked and not result.failures:
        yield _escape_markdown(_format_not_checked(result))
    yield f"As of {result.as_of:%Y-%m-%d %H:%M:%S} UTC."


def _format_summary(job: Verdict) -> str:
    node_notes = (note.message for note in job.notes if note.code in ("no-matching-node", "pod-larger-than-nodes"))
    return " ".join((job.summary, *node_notes))


def _format_not_checked(result: CheckResult) -> str:
    return f"Not checked: {'; '.join(result.not_checked)}."


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(text: str) -> str:
    """A word joiner after "@" prevents a mention, which a backslash does not."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", CONTROL_CHARACTERS.sub(" ", text)).replace("@", "@\N{WORD JOINER}")


def _format_omitted_rows(table: Table) -> str:
    return f"Not shown: {format_count(table.omitted_count, 'more row')}."


def _build_tables(result: CheckResult) -> list[Table]:
    tables = build_what_if_tables(result)
    if result.changed:
        rows = list(map(_build_change_row, result.changed))
        title = f"Applying this would change the verdict of {format_count(result.changed_count, 'job')}"
        tables.append(Table(title, ["Namespace", "Name", "Now", "Afterwards"], rows, result.changed_count - len(rows)))
    if result.replay:
        tables.append(build_replay_table(result.replay))
    return tables


def _list_replay_remarks(result: CheckResult) -> list[str]:
    return [result.replay.accuracy, *result.replay.notes] if result.replay else []


def _build_change_row(change: Change) -> list[str]:
    job = change.before
    return [job.namespace, format_object_name(job.kind, job.name), _format_state(job), _format_state(change.after)]


def _format_state(job: Verdict | None) -> str:
    if job is None:
        return "outside Kueue"
    return job.state + (f" ({', '.join(cause.code for cause in job.causes)})" if job.causes else "")
