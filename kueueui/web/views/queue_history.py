"""The history section of the ClusterQueue and LocalQueue pages."""

from datetime import UTC, datetime
from typing import Any

from django.http import HttpRequest

from kueueui.formatting import get_resource_rank
from kueueui.records.base import Timestamp
from kueueui.time_ranges import InvalidTime, parse_time
from kueueui.verdicts.queries.history import RANGES, RangeName, get_default_range, get_history, parse_bounds
from kueueui.verdicts.queries.moments import get_moment
from kueueui.verdicts.scope import Scope
from kueueui.web.charts import ChartBuilder
from kueueui.web.history_events import format_event_title, format_field_change
from kueueui.web.polling import get_mirror_status

MAX_LISTED_MOMENT_JOBS = 15


def build_history_context(
    request: HttpRequest, scope: Scope, cluster_queue: str, local_queue: str = ""
) -> dict[str, Any]:
    now, error = get_mirror_status(request).now, ""
    try:
        bounds = parse_bounds(request.GET.get("from", ""), request.GET.get("to", ""), now)
        moment_at = parse_time("at", request.GET.get("at", ""), now)
    except InvalidTime as invalid_time:
        bounds, moment_at, error = None, None, str(invalid_time)
    requested_range: RangeName | None = next((name for name in RANGES if name == request.GET.get("range")), None)
    selection = bounds or requested_range or get_default_range(now)
    history = get_history(scope, selection, now, cluster_queue, local_queue)
    flavors = list(dict.fromkeys(usage.flavor for usage in history.use))
    selected_flavor = request.GET.get("flavor")
    if selected_flavor not in flavors:
        most_used = max(history.use, key=lambda usage: sum(map(bool, usage.used)), default=None)
        selected_flavor = most_used.flavor if most_used else None
    tenant_label = "This LocalQueue" if local_queue else "" if scope.is_cluster_wide else "Your namespaces"
    builder = ChartBuilder(history)
    usages = sorted(history.use, key=lambda usage: get_resource_rank(usage.resource))
    charts = [builder.build_usage_chart(usage, tenant_label) for usage in usages if usage.flavor == selected_flavor]
    charts += [builder.build_pending_chart(), builder.build_wait_chart(), builder.build_preemption_chart()]
    if history.share:
        charts.append(builder.build_share_chart(history.share))
    moment = None if moment_at is None else get_moment(scope, min(moment_at, now), now, cluster_queue, local_queue)
    return {
        "ranges": RANGES,
        "selected_range": "" if bounds else selection,
        "range_label": "in this range" if bounds else f"in the last {selection}",
        "time_inputs": {
            "from": _format_input(bounds and bounds.start),
            "to": _format_input(bounds.end if bounds and request.GET.get("to") else None),
            "at": _format_input(moment_at),
        },
        "time_error": error,
        "flavors": flavors,
        "selected_flavor": selected_flavor,
        "waits": history.overall_waits,
        "step_seconds": history.step_seconds,
        "charts": charts,
        "history_events": [
            (event, format_event_title(event), list(map(format_field_change, event.changes)))
            for event in reversed(history.events)
        ],
        "moment": moment,
        "moment_holders": moment and moment.holders[:MAX_LISTED_MOMENT_JOBS],
        "moment_waiters": moment and moment.waiting[:MAX_LISTED_MOMENT_JOBS],
        "moment_waiter_count": moment and sum(moment.waiting_by_cause.values()),
    }


def _format_input(timestamp: Timestamp | None) -> str:
    """Format the value of a datetime-local input."""
    return "" if timestamp is None else f"{datetime.fromtimestamp(timestamp, UTC):%FT%T}".removesuffix(":00")
