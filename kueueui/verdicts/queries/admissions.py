"""The intervals in which jobs held quota."""

from django.db.models import Q, QuerySet

from kueueui.records.base import FlavorResourceQuantities, Timestamp
from kueueui.records.verdict import Ref, ResponseStruct
from kueueui.verdicts.models import Admission, TimelineEntry
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.admissions import decode_usage
from kueueui.verdicts.store.serialization import parse_culprit

__all__ = [
    "AdmissionRow",
    "Ending",
    "FlavorUsage",
    "build_queue_lookup",
    "decode_usage",
    "find_visible_preemptor",
    "list_flavor_usage",
    "list_job_admissions",
    "select_admissions",
]

# A `type` alias works in annotations, but does not expose the model's unscoped manager.
type AdmissionRow = Admission
Ending = Admission.Ending


class FlavorUsage(ResponseStruct, frozen=True):
    flavor: str
    resource: str
    amount: float  # in cores, bytes or units


def list_flavor_usage(usage: FlavorResourceQuantities) -> list[FlavorUsage]:
    return [FlavorUsage(flavor, resource, quantity / 1000) for (flavor, resource), quantity in usage]


def build_queue_lookup(cluster_queue: str, local_queue: str) -> dict[str, str]:
    """Match a ClusterQueue's rows, or only those of `local_queue`, which may have pointed to another one before."""
    return {"cluster_queue": cluster_queue} | ({"local_queue": local_queue} if local_queue else {})


def select_admissions(scope: Scope, start: Timestamp, end: Timestamp) -> QuerySet[AdmissionRow]:
    """Select the admissions in `scope` that held quota at any time from `start` to `end`."""
    return Admission.objects.visible_to(scope).filter(Q(ended_at=None) | Q(ended_at__gte=start), reserved_at__lte=end)


def list_job_admissions(scope: Scope, job_id: int) -> list[AdmissionRow]:
    """List one job's admissions, oldest first. Read `preemptor` only through `find_visible_preemptor`."""
    return list(Admission.objects.visible_to(scope).filter(job_id=job_id).order_by("reserved_at", "id"))


def find_visible_preemptor(scope: Scope, row: Admission | TimelineEntry) -> Ref | None:
    """Return the job for which `row` was preempted, or None if there is none or it is outside `scope`."""
    return parse_culprit(row.preemptor) if scope.can_see_tenant(row.preemptor_tenant) else None
