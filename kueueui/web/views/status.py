"""The status page: the watch state of each kind, and the RBAC rules that the dashboard lacks."""

from collections import defaultdict

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope
from kueueui.mirror.watch_state import REVIEW_KINDS, WatchState
from kueueui.notifications.delivery_status import list_delivery_statuses
from kueueui.verdicts.queries.queues import get_kueue_down_since
from kueueui.verdicts.queries.verdicts import load_visible_catalog
from kueueui.web.polling import enable_polling, get_mirror_status, get_request_scope

_MAX_DISAGREEMENT_ROWS = 20
# Tone and label by watch state, most severe first.
_STATE_BADGES = {
    "forbidden": ("error", "Forbidden"),
    "failing": ("error", "Failing"),
    "starting": ("waiting", "Starting"),
    "syncing": ("waiting", "Catching up"),
    "unread": ("unknown", "Not read"),
    "current": ("success", "Current"),
    "absent": ("plain", "Not installed"),
}


def _group_missing_rules(watches: list[WatchState]) -> list[tuple[str, str]]:
    """Group the missing RBAC rules by Role or ClusterRole, so that an admin grants no more than is required."""
    rules_by_role = defaultdict[str, list[str]](list)
    for watch in watches:
        namespace = "Kueue's namespace" if watch.kind in ("ConfigMap", "Lease") else watch.namespace
        if watch.rbac_rule:
            rules_by_role[f"its Role in {namespace}" if namespace else "its ClusterRole"].append(watch.rbac_rule)
    return [(role, "\n".join(rules)) for role, rules in rules_by_role.items()]


def _get_status_version(request: HttpRequest) -> object:
    return [(watch.state, watch.error_count) for watch in get_mirror_status(request).kinds], get_request_scope(
        request
    ).is_cluster_wide and list_delivery_statuses()


@enable_polling(get_version=_get_status_version)
def show_status(request: HttpRequest) -> HttpResponse:
    scope, mirror = get_scope(request), get_mirror_status(request)
    watches = [watch for watch in mirror.kinds if not watch.namespace or scope.can_see(watch.namespace)]
    watches.sort(key=lambda watch: (list(_STATE_BADGES).index(watch.state), watch.kind, watch.namespace))
    catalog = load_visible_catalog(scope)
    context = {
        "watches": [(watch, *_STATE_BADGES[watch.state]) for watch in watches if watch.state != "absent"],
        "absent_kinds": list(dict.fromkeys(watch.kind for watch in watches if watch.state == "absent")),
        "missing_rules": _group_missing_rules(watches),
        "namespaces": list(filter(scope.can_see, mirror.coverage.namespaces or ())),
        # The API server's URL and its errors, which may name any namespace, require a cluster-wide scope.
        "is_cluster_wide": scope.is_cluster_wide,
        "review_kinds": REVIEW_KINDS,
        "is_sign_in_blocked": any(watch.kind in REVIEW_KINDS and watch.state == "forbidden" for watch in watches),
        "kueue_down_since": get_kueue_down_since(scope),
        "release": catalog.release,
        "disagreements": catalog.disagreements[:_MAX_DISAGREEMENT_ROWS],
        "disagreement_count": sum(jobs.count for jobs in catalog.disagreements),
        "actions_enabled": settings.KUEUEUI_ACTIONS,
        "events_enabled": settings.KUEUEUI_EVENTS,
        "deliveries": list_delivery_statuses() if scope.is_cluster_wide else [],
        "retention_days": settings.KUEUEUI_RETENTION_DAYS,
    }
    return render(request, "status.html", context)
