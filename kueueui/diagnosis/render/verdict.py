"""Renders a JobDiagnosis and the shared queue state as a Verdict.

One admission changes the position and available quota of every job behind it, so a stored diagnosis holds only wait
reason flags. The causes that quote figures or name other jobs are built here at read time, for one user's scope.
"""

from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime
from functools import lru_cache

from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.queues.quota_availability import ContestedResources, QuotaAvailability
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.render import contention, flavor_scan
from kueueui.diagnosis.render.contention import JobRedactor
from kueueui.diagnosis.render.headline import format_summary
from kueueui.diagnosis.render.preemption import format_preemption
from kueueui.diagnosis.render.redaction import REDACTED_JOB
from kueueui.diagnosis.render.shortfalls import format_quota_headline
from kueueui.diagnosis.render.topology import build_topology_full_cause
from kueueui.diagnosis.summary import get_cause_rank, get_wait_codes
from kueueui.formatting import format_timestamp, get_resource_rank, join_sentences
from kueueui.records.base import (
    Condition,
    FlavorResource,
    FrozenStruct,
    MilliQuantity,
    ResourceList,
    Timestamp,
    find_condition,
)
from kueueui.records.job_diagnosis import JobDiagnosis, WorkloadRequest
from kueueui.records.queue_state import JobSummary, PreemptionForecast, QueueState, SharedState
from kueueui.records.snapshot import classify_outcome
from kueueui.records.verdict import MAX_OBJECTS, Cause, KueueSays, Note, QuotaRow, Ref, RuledOut, Stage, State, Verdict
from kueueui.scheduler.quota_bounds import sum_requests_by_flavor

_PREEMPTION_REASONS = {
    "InClusterQueue": ", which takes precedence in the same queue",
    "InCohortFairSharing": ", whose queue had less than its fair share",
    "InCohortReclamation": ", whose queue reclaimed the quota that it had lent",
    "InCohortReclaimWhileBorrowing": ", which has a higher priority in another queue",
}
_MAX_CACHE_ENTRIES = 4096  # bounds memory use when exporting many distinct jobs


class _QueueDetails(FrozenStruct, frozen=True):
    causes: tuple[Cause, ...] = ()
    quota: tuple[QuotaRow, ...] = ()
    ruled_out: tuple[RuledOut, ...] = ()
    quota_headline: str = ""


_NO_QUEUE_DETAILS = _QueueDetails()
_GENERIC_QUOTA_CAUSE = build_cause(
    "quota-in-use", "nobody", "other jobs are using the quota that it needs", "The quota is in use."
)
_STATUS_NAMES = {True: "True", False: "False", None: "Unknown"}

# For each quota row: the index of its requested amount, its flavor and resource, and its available and maximum quota.
type _RowTemplates = list[tuple[int, str, str, float, float]]


@lru_cache(maxsize=16)  # a job's conditions often have its creation time
def to_datetime(timestamp: Timestamp | None) -> datetime | None:
    return datetime.fromtimestamp(timestamp, UTC) if timestamp else None


def _render_condition(condition: Condition) -> KueueSays:
    status, since = _STATUS_NAMES[condition.status], to_datetime(condition.transitioned_at)
    return KueueSays(condition.type, status, condition.reason, condition.message, since)


def _render_requests(requests: ResourceList) -> dict[str, float]:
    amounts = dict(requests)
    return {resource: amounts[resource] / 1000 for resource in _sort_resource_names(tuple(amounts))}


@lru_cache(maxsize=1024)
def _sort_resource_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(names, key=get_resource_rank))


class VerdictRenderer:
    """Renders verdicts for one user, naming only jobs in namespaces for which `can_view_namespace` is true.

    `is_brief` is for tables, and twice as fast: `quota` and `kueue_says` are empty, and `quota-in-use` may be generic.
    """

    def __init__(
        self,
        shared_state: SharedState,
        can_view_namespace: Callable[[str], bool] = lambda namespace: True,
        is_brief: bool = False,
    ) -> None:
        self._is_brief = is_brief
        self.shared_state = shared_state
        self.can_view_namespace = can_view_namespace
        self._redactor = JobRedactor(can_view_namespace)
        self._availability_by_queue: dict[str, QuotaAvailability] = {}
        self._holders_cache: dict[tuple[str, ContestedResources], tuple[Cause, str]] = {}
        self._row_templates: dict[tuple[str, tuple[FlavorResource, ...]], _RowTemplates] = {}
        self._cause_cache: dict[Hashable, Cause] = {}  # a few entries per queue
        self._queue_details_cache: dict[Hashable, _QueueDetails] = {}

    def render_verdict(self, diagnosis: JobDiagnosis, position: int | None = None) -> Verdict:
        causes, request = diagnosis.causes, diagnosis.workload_request
        conditions, details = diagnosis.conditions, _NO_QUEUE_DETAILS
        if (diagnosis.unredacted_causes or diagnosis.unredacted_conditions) and self.can_view_namespace(""):
            causes = tuple([diagnosis.unredacted_causes.get(cause.message, cause) for cause in causes])
            conditions = diagnosis.unredacted_conditions or conditions
        queue_state = self.shared_state.queues.get(diagnosis.cluster_queue)
        if (wait_codes := get_wait_codes(diagnosis)) or request:
            details = self._get_queue_details(diagnosis, wait_codes, self._get_forecast(diagnosis, queue_state))
            causes = _sort_causes(causes + details.causes) if causes else details.causes
        first_cause = causes[0] if causes else None
        position = position if diagnosis.phase == "queued" else None
        notes, preemptor_name = diagnosis.notes, ""
        if diagnosis.preempted_at:
            preemptor_name = self._format_preemptor(diagnosis)
            if not diagnosis.outcome:
                notes = (*notes, self._build_preempted_note(diagnosis))
        may_preempt = queue_state and (queue_state.victims or diagnosis.key in queue_state.preemptions)
        created_at, started_at = diagnosis.created_at, diagnosis.started_at
        return Verdict(
            kind=diagnosis.kind,
            namespace=diagnosis.namespace,
            name=diagnosis.name,
            workload=diagnosis.workload or None,
            state=_get_state(diagnosis, first_cause),
            summary=format_summary(diagnosis, causes, position, details.quota_headline, preemptor_name),
            causes=causes,
            notes=notes,
            position=position,
            preempts=self._list_preempted_jobs(diagnosis) if may_preempt else (),
            quota=details.quota,
            cluster=diagnosis.worker_cluster or None,
            workers=diagnosis.workers,
            uid=diagnosis.uid,
            who=first_cause.who if first_cause else "nobody",
            stage=_get_stage(diagnosis, first_cause),
            owner=diagnosis.owner or None,
            sweep=diagnosis.sweep or None,
            local_queue=diagnosis.local_queue or None,
            cluster_queue=diagnosis.cluster_queue or None,
            priority=diagnosis.priority,
            priority_class=diagnosis.priority_class or None,
            requests=_render_requests(diagnosis.requests),
            flavors_ruled_out=details.ruled_out,
            kueue_says=() if self._is_brief else tuple(map(_render_condition, conditions)),
            created_at=to_datetime(created_at),
            started_at=to_datetime(started_at),
            finished_at=to_datetime(diagnosis.finished_at),
            outcome=classify_outcome(diagnosis.outcome),
            evictions=diagnosis.evictions.count if diagnosis.evictions else 0,
            lost_seconds=diagnosis.past_run_seconds,
            wait_seconds=(
                max(0.0, started_at - created_at - diagnosis.past_run_seconds) if started_at and created_at else None
            ),
        )

    def list_holders(self, diagnosis: JobDiagnosis) -> list[JobSummary]:
        """List the jobs that hold the quota that `diagnosis` requests, largest first.

        The result is not redacted: check `can_view_namespace` before showing a name.
        """
        request = diagnosis.workload_request
        if not request or not (availability := self._get_availability(diagnosis.cluster_queue)):
            return []
        contested = availability.get_contested_resources(request, availability.get_shortfalls(request))
        return [holder for holder, _, _ in availability.list_largest_holders(contested)]

    def _get_availability(self, queue_name: str) -> QuotaAvailability | None:
        if queue_name not in self._availability_by_queue and queue_name in self.shared_state.queues:
            self._availability_by_queue[queue_name] = QuotaAvailability(self.shared_state, queue_name)
        return self._availability_by_queue.get(queue_name)

    def _get_queue_details(
        self, diagnosis: JobDiagnosis, wait_codes: tuple[str, ...], forecast: PreemptionForecast | None
    ) -> _QueueDetails:
        """Return the wait causes and quota rows, cached across jobs with equal requests and wait reasons."""
        request, wait_reasons = diagnosis.workload_request, diagnosis.wait_reasons
        # Causes that quote the job's own victims or conditions cannot be shared with other jobs.
        is_specific = wait_reasons.preempting or "awaiting-kueue" in wait_codes or forecast
        job_key = diagnosis.key if is_specific else None
        cache_key = diagnosis.cluster_queue, request, diagnosis.priority, wait_reasons, wait_codes, job_key
        if (details := self._queue_details_cache.get(cache_key)) is None:
            if len(self._queue_details_cache) >= _MAX_CACHE_ENTRIES:
                self._queue_details_cache.clear()
            availability = self._get_availability(diagnosis.cluster_queue)
            quota_rows: tuple[QuotaRow, ...] = ()
            shortfalls: dict[FlavorResource, MilliQuantity] = {}
            headline = ""
            if availability and request:
                quota_rows = () if self._is_brief else self._build_quota_rows(availability, request)
                if "quota-in-use" in wait_codes:
                    shortfalls = availability.get_shortfalls(request)
                    headline = format_quota_headline(shortfalls, availability.net_available)
            causes = tuple(
                [self._build_wait_cause(code, diagnosis, availability, shortfalls, forecast) for code in wait_codes]
            )
            details = _QueueDetails(_sort_causes(causes), quota_rows, _merge_exclusions(request), headline)
            self._queue_details_cache[cache_key] = details
        return details

    def _build_quota_rows(self, availability: QuotaAvailability, request: WorkloadRequest) -> tuple[QuotaRow, ...]:
        requested = sum_requests_by_flavor(request.groups)
        keys, amounts = tuple(requested), list(requested.values())
        if (templates := self._row_templates.get((availability.name, keys))) is None:
            templates = self._row_templates[availability.name, keys] = [
                (keys.index(key), *key, availability.available[key] / 1000, availability.quotas[key].maximum / 1000)
                for key in _sort_flavor_resources(keys)
                if key in availability.quotas
            ]
        return tuple(
            [
                QuotaRow(flavor, resource, amounts[index] / 1000, available, maximum)
                for index, flavor, resource, available, maximum in templates
            ]
        )

    def _build_wait_cause(
        self,
        code: str,
        diagnosis: JobDiagnosis,
        availability: QuotaAvailability | None,
        shortfalls: dict[FlavorResource, MilliQuantity],
        forecast: PreemptionForecast | None,
    ) -> Cause:
        queue_name, request, redactor = diagnosis.cluster_queue, diagnosis.workload_request, self._redactor
        queue_state = availability.queue_state if availability else None
        looping_head = queue_state.head if queue_state and diagnosis.wait_reasons.has_looping_head else None
        match code:
            case "quota-in-use" if looping_head and not diagnosis.wait_reasons.behind_head:
                return flavor_scan.build_looping_head_cause(looping_head, queue_name, redactor)
            case "behind-queue-head" if looping_head:
                return flavor_scan.build_behind_looping_head_cause(looping_head, queue_name, redactor)
            # With shortfalls, the summary has the quota headline instead of this cause's.
            case "quota-in-use" if availability and request and not (self._is_brief and shortfalls):
                if availability.queue_state.reserving_heads and not shortfalls:
                    return contention.build_reserved_quota_cause(availability, redactor)
                contested = availability.get_contested_resources(request, shortfalls)
                if (cached := self._holders_cache.get((queue_name, contested))) is None:
                    cached = self._holders_cache[queue_name, contested] = (
                        contention.build_holders_cause(availability, contested, redactor),
                        contention.format_available_quota(availability, contested),
                    )
                preemption_text = ""
                if not diagnosis.wait_reasons.preempting and (shortfalls or (forecast and forecast.targets)):
                    preemption_text = format_preemption(
                        availability, shortfalls, diagnosis.priority or 0, forecast, redactor.format_jobs
                    )
                return contention.build_quota_in_use_cause(availability, shortfalls, preemption_text, *cached)
            case "quota-in-use":
                return _GENERIC_QUOTA_CAUSE
            case "behind-queue-head":
                head_blocked = diagnosis.wait_reasons.head_blocked
                return self._get_or_build_cause(
                    (code, queue_name, head_blocked),
                    contention.build_behind_head_cause,
                    queue_state,
                    queue_name,
                    head_blocked,
                    redactor,
                )
            case "preemption-in-progress":
                victims = queue_state.victims.get(diagnosis.workload_uid, ()) if queue_state else ()
                return contention.build_preemption_cause(victims, queue_name, redactor)
            case "waiting-for-pods-ready":
                unready_jobs = self.shared_state.cluster.unready
                return self._get_or_build_cause(code, contention.build_pods_ready_cause, unready_jobs, redactor)
            case "topology-no-fit":
                return build_topology_full_cause(request, queue_state, redactor)
        return _build_awaiting_kueue_cause(diagnosis)

    def list_preemption_targets(self, diagnosis: JobDiagnosis) -> Sequence[JobSummary]:
        """List the jobs that Kueue is evicting for `diagnosis`, or else those that it will. They are not redacted."""
        state = self.shared_state.queues.get(diagnosis.cluster_queue)
        if diagnosis.phase != "queued" or state is None or not (state.victims or state.preemptions):
            return ()
        forecast = self._get_forecast(diagnosis, state)
        return state.victims.get(diagnosis.workload_uid) or (forecast.targets if forecast else ())

    def _get_forecast(self, diagnosis: JobDiagnosis, queue_state: QueueState | None) -> PreemptionForecast | None:
        """Fair sharing and feature gates decide whom a job preempts, so there is no forecast while they are unknown."""
        if queue_state is None or self.shared_state.cluster.has_unapplied_config:
            return None
        return queue_state.preemptions.get(diagnosis.key)

    def _list_preempted_jobs(self, diagnosis: JobDiagnosis) -> tuple[Ref, ...]:
        targets = self.list_preemption_targets(diagnosis)
        return tuple([target.job for target in targets if self._redactor.filter_ref(target.job)])[:MAX_OBJECTS]

    def _get_or_build_cause(self, cache_key: Hashable, factory: Callable[..., Cause], *arguments: object) -> Cause:
        if cache_key not in self._cause_cache:
            self._cause_cache[cache_key] = factory(*arguments)
        return self._cause_cache[cache_key]

    def _format_preemptor(self, diagnosis: JobDiagnosis) -> str:
        """Return the job's name within the namespace, and the namespace otherwise; "" if it is not known."""
        if not (preemptor := diagnosis.preemptor):
            return ""
        if preemptor.namespace == diagnosis.namespace:
            return preemptor.name
        return (preemptor.namespace or "") if self._redactor.filter_ref(preemptor) else REDACTED_JOB

    def _build_preempted_note(self, diagnosis: JobDiagnosis) -> Note:
        preemptor = self._redactor.format_name(diagnosis.preemptor) if diagnosis.preemptor else "another job"
        condition = find_condition(diagnosis.conditions, "Preempted")
        reason = _PREEMPTION_REASONS.get(condition.reason if condition else "", "")
        preempted_at = format_timestamp(diagnosis.preempted_at or 0)
        return Note("preempted", f"It was preempted at {preempted_at} by {preemptor}{reason}.")


def _sort_causes(causes: tuple[Cause, ...]) -> tuple[Cause, ...]:
    return (
        tuple(sorted(causes, key=lambda cause: get_cause_rank(cause.code, cause.blocks))) if len(causes) > 1 else causes
    )


def _build_awaiting_kueue_cause(diagnosis: JobDiagnosis) -> Cause:
    if not diagnosis.workload:
        message = "The job is new and nothing is in its way. Kueue normally puts it in its queue within seconds."
        return build_cause("awaiting-kueue", "nobody", "it is new, and Kueue has yet to queue it", message)
    reserved = find_condition(diagnosis.conditions, "QuotaReserved")
    message = join_sentences(
        "The job fits in its queue's free quota and nothing is in its way. Kueue normally starts such a job within",
        "seconds; if this lasts, an admin should look at Kueue's log.",
        reserved and reserved.message and f"What Kueue last said may be out of date: {reserved.message}",
    )
    return build_cause("awaiting-kueue", "nobody", "it fits now, and Kueue has yet to start it", message)


@lru_cache(maxsize=1024)
def _sort_flavor_resources(keys: tuple[FlavorResource, ...]) -> tuple[FlavorResource, ...]:
    flavors = list(dict.fromkeys(flavor for flavor, _ in keys))
    # A flavor with accelerators may be in a later resource group than one with only CPU and memory.
    flavors.sort(key=lambda name: not any(flavor == name and "/" in resource for flavor, resource in keys))
    return tuple(sorted(keys, key=lambda key: (flavors.index(key[0]), get_resource_rank(key[1]))))


def _merge_exclusions(request: WorkloadRequest | None) -> tuple[RuledOut, ...]:
    """Return one entry per flavor, although each pod set can have its own reason."""
    if not (request and request.ruled_out):
        return ()
    reasons: dict[str, list[str]] = {}
    for exclusion in request.ruled_out:
        reasons.setdefault(exclusion.flavor, []).append(exclusion.reason)
    return tuple(RuledOut(flavor, join_sentences(*texts)) for flavor, texts in reasons.items())


def _get_state(diagnosis: JobDiagnosis, first_cause: Cause | None) -> State:
    if first_cause:
        return "blocked" if first_cause.blocks else "waiting"
    return "finished" if diagnosis.outcome else "running"


def _get_stage(diagnosis: JobDiagnosis, first_cause: Cause | None) -> Stage:
    if first_cause is None:
        if diagnosis.started_at or diagnosis.outcome in ("", "Succeeded"):
            return "running"
        return "checks" if diagnosis.reserved_at else "quota" if diagnosis.workload else "workload"
    if diagnosis.phase in ("reserved", "unmanaged") and not diagnosis.evicting:
        return "pods" if diagnosis.started_at or diagnosis.phase == "unmanaged" else "checks"
    if not diagnosis.workload:
        return "workload"
    stage = CAUSE_REGISTRY[first_cause.code].stage if first_cause.code in CAUSE_REGISTRY else "queue"
    return "queue" if stage == "workload" else stage
