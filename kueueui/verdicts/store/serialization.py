"""Conversion between a JobDiagnosis and its `Job` row."""

import hashlib
from collections.abc import Iterable, Iterator

import msgspec
from django.db.models import QuerySet

from kueueui.bulk_insert import build_row
from kueueui.diagnosis.summary import VerdictSummary
from kueueui.formatting import is_gpu
from kueueui.records.base import Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import Ref
from kueueui.streaming import stream_rows
from kueueui.verdicts.models import Job

_MAX_NAME_BYTES = 253
_MAX_KIND_BYTES = 63
_MAX_CULPRIT_BYTES = 350
decode_diagnosis_json = msgspec.json.Decoder(JobDiagnosis).decode


def decode_diagnosis(row: Job) -> JobDiagnosis:
    return decode_diagnosis_json(row.diagnosis)


def iter_diagnoses(rows: QuerySet[Job]) -> Iterator[JobDiagnosis]:
    """Decode the diagnoses of `rows` without building model instances, which would take longer than the decoding."""
    return map(decode_diagnosis_json, stream_rows(rows.values_list("diagnosis", flat=True)))


def sanitize_text(text: str, max_bytes: int = _MAX_NAME_BYTES) -> str:
    """Remove NUL characters from `text` and truncate it to `max_bytes`.

    PostgreSQL rejects NUL and long index entries, and any user can put either in an annotation.
    """
    return text.replace("\0", "").encode()[:max_bytes].decode(errors="ignore")


def format_culprit(culprit: Ref | None) -> str:
    """Format `culprit` as "Kind/namespace/name", or as "" if it is None."""
    if not culprit:
        return ""
    return sanitize_text(f"{culprit.kind}/{culprit.namespace or ''}/{culprit.name}", _MAX_CULPRIT_BYTES)


def join_culprits(culprits: Iterable[Ref | None]) -> str:
    """Format the `culprits` column. Each entry is between newlines, so that a substring match is exact."""
    return "".join(f"\n{format_culprit(culprit)}" for culprit in dict.fromkeys(culprits) if culprit) + "\n"


def parse_culprit(text: str) -> Ref | None:
    """Parse "Kind/namespace/name". Returns None if `text` has another format."""
    if text.count("/") < 2:
        return None
    kind, namespace, name = text.split("/", 2)
    return Ref(kind, namespace or None, name)


def compute_fingerprint(body: bytes) -> int:
    """Hash `body` to a signed 64-bit integer."""
    return int.from_bytes(hashlib.blake2b(body, digest_size=8).digest(), signed=True)


def build_job_row(diagnosis: JobDiagnosis, body: bytes, summary: VerdictSummary, changed_at: Timestamp) -> Job:
    """Build an unsaved row. `body` is `diagnosis` encoded as JSON."""
    return build_row(
        Job,
        key=diagnosis.key,
        tenant=diagnosis.tenant,
        namespace=diagnosis.namespace,
        kind=sanitize_text(diagnosis.kind.lower(), _MAX_KIND_BYTES),
        name=sanitize_text(diagnosis.name),
        workload=sanitize_text(diagnosis.workload),
        state=summary.state,
        phase=diagnosis.phase,
        who=summary.who,
        cause=next(iter(summary.codes), ""),
        causes=f",{','.join(dict.fromkeys(summary.codes))},",
        culprit=format_culprit(summary.culprit),
        culprits=join_culprits(cause.culprit for cause in diagnosis.causes),
        local_queue=sanitize_text(diagnosis.local_queue),
        cluster_queue=sanitize_text(diagnosis.cluster_queue),
        priority=diagnosis.priority or 0,
        priority_class=sanitize_text(diagnosis.priority_class),
        priority_class_kind=diagnosis.priority_class_kind,
        other_classes=join_culprits(diagnosis.other_classes) if diagnosis.other_classes else "",
        owner=sanitize_text(diagnosis.owner),
        sweep=sanitize_text(diagnosis.sweep),
        cluster=sanitize_text(diagnosis.worker_cluster) or None,
        cpus=sum(quantity for resource, quantity in diagnosis.requests if resource == "cpu") / 1000,
        gpus=sum(quantity for resource, quantity in diagnosis.requests if is_gpu(resource)) / 1000,
        created_at=diagnosis.created_at,
        changed_at=changed_at,
        started_at=diagnosis.started_at,
        finished_at=diagnosis.finished_at,
        fingerprint=0,  # matches no diagnosis; the writer sets it for a live job
        labels="".join(f"\n{key}={value}" for key, value in sorted(diagnosis.labels.items())) + "\n",
        diagnosis=body.decode(),
    )
