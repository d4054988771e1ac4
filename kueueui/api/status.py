"""The endpoint that reports the state of the mirror."""

from datetime import datetime

from django.conf import settings
from django.http import HttpRequest

from kueueui.accounts.permissions import get_scope
from kueueui.api.router import ApiRouter
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.mirror import status, watch_state
from kueueui.records.cluster_config import VersionSource
from kueueui.records.verdict import ResponseStruct
from kueueui.verdicts.queries.queues import get_kueue_down_since
from kueueui.verdicts.queries.verdicts import load_visible_catalog

router = ApiRouter(tags=["Cluster"])


class KindStatus(ResponseStruct, frozen=True):
    kind: str
    namespace: str | None
    state: watch_state.State
    api_version: str | None
    problem: str | None
    rule: str | None  # the RBAC rule that would grant the missing permission
    errors: int
    listed_at: datetime | None


class KueueStatus(ResponseStruct, frozen=True):
    version: str  # the release whose rules are applied
    oldest_version: str | None  # set if `version` is assumed: any release from this one to `version` may be running
    source: VersionSource
    feature_gates: dict[str, bool]  # those that are set explicitly


class MirrorStatus(ResponseStruct, frozen=True):
    source: str
    now: datetime | None
    as_of: datetime | None
    age_seconds: float | None
    synced: bool
    stale: bool
    read_only: bool
    kinds: list[KindStatus]
    kueue: KueueStatus | None  # null before the first diagnosis
    disagreements: int  # the jobs that fit by the dashboard's arithmetic, and that Kueue keeps refusing
    kueue_down_since: datetime | None  # Kueue's last Lease renewal, if the Lease has expired


@router.register_endpoint("GET", "/status", MirrorStatus)
def get_status(request: HttpRequest) -> MirrorStatus:
    """Get the state of the mirror

    The API server's errors may name any namespace, so `problem` is null unless the caller may see them all.
    """
    scope, mirror = get_scope(request), status.get_current_status()
    kinds = [
        KindStatus(
            kind=watch.kind,
            namespace=watch.namespace or None,
            state=watch.state,
            api_version=watch.api_version or None,
            problem=(watch.problem or None) if scope.is_cluster_wide else None,
            rule=watch.rbac_rule or None,
            errors=watch.error_count,
            listed_at=to_datetime(watch.listed_at),
        )
        for watch in mirror.kinds
        if not watch.namespace or scope.can_see(watch.namespace)
    ]
    catalog = load_visible_catalog(scope)
    release = catalog.release
    return MirrorStatus(
        source=settings.KUEUEUI_SOURCE,
        now=to_datetime(mirror.now),
        as_of=to_datetime(mirror.as_of),
        age_seconds=mirror.age,
        synced=mirror.synced,
        stale=mirror.stale,
        read_only=settings.KUEUEUI_READ_ONLY,
        kinds=kinds,
        kueue=KueueStatus(release.version, release.oldest_version or None, release.source, release.gates)
        if release
        else None,
        disagreements=sum(jobs.count for jobs in catalog.disagreements),
        kueue_down_since=to_datetime(get_kueue_down_since(scope)),
    )
