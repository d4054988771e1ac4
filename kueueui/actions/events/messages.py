"""Selects the causes that get a Warning event, and builds the Event manifests."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from django.conf import settings

from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import Cause
from kueueui.scheduler.label_matching import is_object_name
from kueueui.verdicts.queries.priority_classes import MISSING_CLASS_CODES
from kueueui.verdicts.queries.timeline import REPORTING_CONTROLLER

# Part of every event name, so that a query can exclude the dashboard's own events without decoding them.
NAME_INFIX = f".{REPORTING_CONTROLLER}-"
MAX_MESSAGE_BYTES = 1024
_MISSING_CLASS_CODES = tuple(MISSING_CLASS_CODES.values())
_ALWAYS_REPORTED_CODES = (*_MISSING_CLASS_CODES, "reactivation-stalled", "managed-by-mismatch")
# An uncertain cause does not justify a warning, and a Kueue restart must not create an event for every job.
_NEVER_REPORTED_CODES = ("unknown", "kueue-not-running")


def build_event_name(job_name: str, uid: str, reason: str) -> str:
    """Return a deterministic name, so that the API server rejects a duplicate from any process as AlreadyExists."""
    digest = hashlib.sha256(f"{uid}/{reason}".encode()).hexdigest()[:16]
    # The name of an absent owner comes from an ownerReference, which the API server does not validate.
    prefix = job_name[:200].rstrip(".-")
    return (prefix if is_object_name(prefix) else "job") + NAME_INFIX + digest


def build_events(diagnosis: JobDiagnosis) -> Iterator[dict[str, Any]]:
    """Yield one Event manifest per reason, without timestamps."""
    messages_by_reason = defaultdict(list)
    for cause in _find_unreported_causes(diagnosis):
        messages_by_reason[_format_reason(cause.code)].append(_format_cause(cause))
    # A copy from a MultiKueue manager is listed under its job's name while only its Workload exists.
    is_workload = diagnosis.uid == diagnosis.workload_uid
    kind, name = ("Workload", diagnosis.workload) if is_workload else (diagnosis.kind, diagnosis.name)
    for reason, messages in messages_by_reason.items():
        yield {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {
                "name": build_event_name(diagnosis.name, diagnosis.uid, reason),
                "namespace": diagnosis.namespace,
            },
            "involvedObject": {
                "apiVersion": diagnosis.api_version,
                "kind": kind,
                "namespace": diagnosis.namespace,
                "name": name,
                "uid": diagnosis.uid,
            },
            "type": "Warning",
            "reason": reason,
            "action": reason,
            "message": _truncate_and_append_link(" ".join(messages), diagnosis),
            "source": {"component": REPORTING_CONTROLLER},
            "reportingComponent": REPORTING_CONTROLLER,
        }


def _find_unreported_causes(diagnosis: JobDiagnosis) -> Iterator[Cause]:
    """Yield the blocking causes that Kueue does not report.

    Once Kueue has set a QuotaReserved or Evicted condition, the Workload's status already explains most causes.
    """
    if diagnosis.phase in ("unmanaged", "finished"):
        return
    has_kueue_status = any(condition.type in ("QuotaReserved", "Evicted") for condition in diagnosis.conditions)
    for cause in diagnosis.causes:
        if (
            cause.blocks
            and cause.code not in _NEVER_REPORTED_CODES
            and (cause.code in _ALWAYS_REPORTED_CODES or cause.cluster or not has_kueue_status)
        ):
            yield cause
    if diagnosis.wait_reasons.behind_head and diagnosis.wait_reasons.head_blocked and not has_kueue_status:
        # Do not name the head job, which may belong to another tenant.
        message = (
            f'The ClusterQueue "{diagnosis.cluster_queue}" starts jobs strictly in order, and the job at its head '
            "cannot start. This one waits until an admin fixes or deactivates that job."
        )
        yield Cause("behind-queue-head", message, "admin")


def _format_reason(code: str) -> str:
    return code.replace("-missing", "-not-found").title().replace("-", "")


def _format_cause(cause: Cause) -> str:
    if cause.code in _MISSING_CLASS_CODES and cause.culprit and not cause.cluster:
        # Start with Kueue's own error text, so that a search for that text finds the event.
        return f'{cause.culprit.kind} "{cause.culprit.name}" not found. {cause.message}'
    return cause.message


def _truncate_and_append_link(text: str, diagnosis: JobDiagnosis) -> str:
    link = ""
    if settings.KUEUEUI_PUBLIC_URL:
        link = f" See {settings.KUEUEUI_PUBLIC_URL}" + quote(
            f"/jobs/{diagnosis.namespace}/{diagnosis.kind.lower()}/{diagnosis.name}/"
        )
    available_bytes, encoded = MAX_MESSAGE_BYTES - len(link.encode()), text.encode()
    if len(encoded) > available_bytes:
        text = encoded[: available_bytes - 3].decode(errors="ignore") + "..."
    return text + link
