"""Which LocalQueue a job names."""

from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.records.base import QUEUE_LABEL
from kueueui.records.jobs import Job
from kueueui.records.pods import Pod
from kueueui.scheduler.releases import Feature


def get_queue_name(store: ObjectStore, record: Job | Pod) -> str:
    """Return the name of the LocalQueue that `record` is submitted to, or an empty string."""
    label = record.labels.get(QUEUE_LABEL, "")
    annotation = "" if label else record.annotations.get(QUEUE_LABEL, "")
    return annotation if annotation and not store.has_feature(Feature.QUEUE_NAME_BY_LABEL_ONLY) else label
