"""The growth of an elastic job as an entry in its ClusterQueue. It competes like a job, but has no verdict."""

from msgspec.structs import replace

from kueueui.records.base import Condition
from kueueui.records.job_diagnosis import JobDiagnosis

_KEY_SUFFIX = "#scale-up"


class DiagnosisMap(dict[str, JobDiagnosis]):
    """The jobs' diagnoses by key. Subscription also finds the entries in `scale_ups`, which are not items."""

    def __init__(self) -> None:
        super().__init__()
        self.scale_ups: dict[str, JobDiagnosis] = {}

    def __missing__(self, key: str) -> JobDiagnosis:
        return self.scale_ups[key]


def get_job_key(entry_key: str) -> str:
    return entry_key.removesuffix(_KEY_SUFFIX)


def build_scale_up_entry(job: JobDiagnosis) -> JobDiagnosis | None:
    if (scale_up := job.scale_up) is None:
        return None
    return replace(
        job,
        key=job.key + _KEY_SUFFIX,
        phase="queued",
        workload=scale_up.workload,
        workload_uid=scale_up.workload_uid,
        queued_at=scale_up.queued_at,
        pod_count=scale_up.pod_count,
        requests=scale_up.requests,
        workload_request=scale_up.workload_request,
        conditions=(Condition("QuotaReserved", False),) if scale_up.is_attempted else (),
        causes=(),
        usage=(),
        topology_usage=(),
        scale_up=None,
        reserved_at=None,
        started_at=None,
    )
