"""Triage queries: stuck jobs grouped by first cause and culprit, ranked by the resource-hours spent waiting."""

from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from django.db.models import Count, F, Max, Min, Sum
from django.db.models.functions import Length

from kueueui.diagnosis.multikueue.remote_causes import parse_culprit_cluster
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.formatting import format_count
from kueueui.records.base import Timestamp
from kueueui.records.verdict import Action, Ref, ResponseStruct, State, Verdict, Who
from kueueui.time_ranges import HOUR
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.filters import build_cause_filters
from kueueui.verdicts.queries.jobs import load_job_rows
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.serialization import parse_culprit

STUCK_STATES = ("blocked", "waiting")
_SINGULAR_VERBS = {"are": "is", "have": "has", "need": "needs", "wait": "waits", "name": "names", "lack": "lacks"}


class GroupTotals(NamedTuple):
    """The database aggregates of one triage group."""

    state: State
    cause: str
    culprit: str
    job_count: int
    namespace_count: int
    gpus: float
    cpus: float
    gpu_hours: float
    cpu_hours: float
    oldest_created_at: Timestamp
    who: Who  # "admin" if any job in the group needs an admin
    example_id: int
    max_causes_length: int  # of the `causes` column

    @property
    def rank(self) -> tuple[float, float, int, int]:
        """The sort key. It is rounded, as the last digits of a sum depend on the order in which rows are read."""
        return -round(self.gpu_hours, 6), -round(self.cpu_hours, 6), -self.job_count, self.example_id

    @property
    def has_other_causes(self) -> bool:
        return self.max_causes_length > len(f",{self.cause},")


class Group(ResponseStruct, frozen=True, kw_only=True):
    """Stuck jobs with one first cause and one culprit. Hours count from each job's submission."""

    summary: str
    state: State
    cause: str
    culprit: Ref | None
    who: Who
    jobs: int
    namespaces: int
    gpus: float
    cpus: float
    gpu_hours: float
    cpu_hours: float
    oldest_created_at: datetime | None
    filters: dict[str, str]  # job list filters that select this group
    actions: tuple[Action, ...]  # a per-job action takes `filters` as parameters instead of one job's name
    example: Verdict


def aggregate_groups(scope: Scope, now: Timestamp) -> list[GroupTotals]:
    """Aggregate the stuck jobs in `scope`, ordered by descending GPU-hours, then CPU-hours."""
    wait_seconds = now - F("created_at")
    stuck_jobs = Job.objects.visible_to(scope).filter(deleted_at=None, state__in=STUCK_STATES)
    # PostgreSQL follows the order of the index `listing` only if the groups start with its first column.
    rows = stuck_jobs.values_list("deleted_at", "state", "cause", "culprit").annotate(
        job_count=Count("*"),
        namespace_count=Count("namespace", distinct=True),
        total_gpus=Sum("gpus"),
        total_cpus=Sum("cpus"),
        gpu_hours=Sum(F("gpus") * wait_seconds) / HOUR,
        cpu_hours=Sum(F("cpus") * wait_seconds) / HOUR,
        oldest=Min("created_at"),
        actor=Min("who"),
        example=Min("id"),
        max_causes_length=Max(Length("causes")),
    )
    return sorted((GroupTotals._make(row[1:]) for row in rows), key=attrgetter("rank"))


def build_groups(reader: VerdictReader, group_totals: Iterable[GroupTotals]) -> list[Group]:
    """Build a Group, with a rendered example verdict, for each of `group_totals`."""
    totals_by_example_id = {totals.example_id: totals for totals in group_totals}
    rows = load_job_rows(reader.scope, list(totals_by_example_id))
    examples = {rendered.row.id: rendered.verdict for rendered in reader.render_jobs(rows)}
    # Skip a group whose example job changed after the aggregation. The next query picks another example.
    return [
        _build_group(totals, example)
        for row_id, totals in totals_by_example_id.items()
        if (example := examples.get(row_id)) and example.causes
    ]


def _build_group(totals: GroupTotals, example: Verdict) -> Group:
    culprit = parse_culprit(totals.culprit)
    filters = build_cause_filters(totals.state, totals.cause, totals.culprit)
    cause = next((candidate for candidate in example.causes if candidate.code == totals.cause), example.causes[0])
    actions = [remedy.action for remedy in cause.remedies if remedy.action]
    if totals.has_other_causes:
        # Such a job still could not start, and at the head of a StrictFIFO queue it would block the others again.
        actions = [action for action in actions if action.name != "reactivate"]
    return Group(
        summary=_format_summary(totals, culprit, example),
        state=totals.state,
        cause=totals.cause,
        culprit=culprit,
        who=totals.who,
        jobs=totals.job_count,
        namespaces=totals.namespace_count,
        gpus=totals.gpus,
        cpus=totals.cpus,
        gpu_hours=round(max(0, totals.gpu_hours), 2),
        cpu_hours=round(max(0, totals.cpu_hours), 2),
        oldest_created_at=to_datetime(totals.oldest_created_at),
        filters=filters,
        actions=tuple(
            _build_bulk_action(action, example, filters) if totals.job_count > 1 else action for action in actions
        ),
        example=example,
    )


def _build_bulk_action(action: Action, example: Verdict, filters: dict[str, str]) -> Action:
    """Replace the parameters of `action` that identify `example` with `filters`. Other actions are unchanged."""
    parameters = action.parameters
    by_name = {"namespace": example.namespace, "kind": example.kind, "name": example.name}
    by_workload = {"namespace": example.namespace, "workload": example.workload}
    for target in (by_name, by_workload):
        if target.items() <= parameters.items():
            return Action(action.name, {key: parameters[key] for key in parameters if key not in target} | filters)
    return action


def _format_summary(totals: GroupTotals, culprit: Ref | None, example: Verdict) -> str:
    definition = CAUSE_REGISTRY.get(totals.cause)
    if definition and (culprit or "{culprit}" not in definition.group_summary):
        predicate = definition.group_summary.format(culprit=f'"{culprit.name}"' if culprit else "")
    else:
        predicate = f"are pending: {definition.title if definition else totals.cause}"
    if worker := culprit and parse_culprit_cluster(culprit):
        predicate += f' (on the worker "{worker}")'
    verb, _, complement = predicate.partition(" ")
    if totals.job_count == 1:
        verb = _SINGULAR_VERBS.get(verb, verb)
    namespaces = example.namespace if totals.namespace_count == 1 else format_count(totals.namespace_count, "namespace")
    return f"{format_count(totals.job_count, 'job')} in {namespaces} {verb} {complement}"
