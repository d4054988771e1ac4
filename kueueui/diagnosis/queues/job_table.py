"""Every JobDiagnosis, by key and grouped by ClusterQueue."""

from collections import defaultdict
from operator import attrgetter

from msgspec.structs import replace

from kueueui.diagnosis.queues.pending_queue import PendingQueue
from kueueui.diagnosis.queues.scale_ups import DiagnosisMap, build_scale_up_entry
from kueueui.diagnosis.queues.scan import WaitReasonsUpdate
from kueueui.diagnosis.state.indexer import Indexer
from kueueui.records.job_diagnosis import JobDiagnosis

# What a PendingQueue reads of a queued job, for its position and for its EquivalenceClass.
_get_position_fields = attrgetter("phase", "cluster_queue", "priority", "queued_at", "workload_uid", "scale_up")
_get_class_fields = attrgetter("workload_request", "inadmissible", "wait_reasons")


class JobTable:
    """Records what changes in `changed_keys` and `dirty_queues`, which the QueueTracker consumes once per batch."""

    def __init__(self, indexer: Indexer) -> None:
        self.diagnoses = DiagnosisMap()
        self.pending_queues: dict[str, PendingQueue] = defaultdict(PendingQueue)  # by ClusterQueue
        # The few holders that findings or other jobs' verdicts mention: evicted, orphaned, or without ready pods.
        self.notable_holders: dict[str, JobDiagnosis] = {}
        self.changed_keys: set[str] = set()
        self.dirty_queues: set[str] = set()  # the ClusterQueues whose jobs or configuration have changed
        self._indexer = indexer

    def find_key(self, uid: str) -> str | None:
        """Return the key of the diagnosis that covers the job, Workload or pod with `uid`."""
        return next((key for key in self._indexer.owner_graph.iter_owner_keys(uid) if key in self.diagnoses), None)

    def set_diagnosis(self, key: str, diagnosis: JobDiagnosis | None) -> None:
        """Store `diagnosis` under `key`, or delete `key` if it is None, and mark the affected queues as dirty."""
        previous = self.diagnoses.get(key)
        if diagnosis and previous and diagnosis.workload_request and diagnosis.cluster_queue == previous.cluster_queue:
            diagnosis = replace(diagnosis, wait_reasons=previous.wait_reasons)
        if diagnosis == previous:
            return
        self.changed_keys.add(key)
        self._indexer.node_usage.update_job(key, diagnosis)
        dirty_queues = set() if _differs_only_in_worker_waits(previous, diagnosis) else self.dirty_queues
        if previous and diagnosis and _has_same_position(previous, diagnosis):
            self.diagnoses[key] = diagnosis
            if _get_class_fields(previous) != _get_class_fields(diagnosis):
                self.pending_queues[diagnosis.cluster_queue].update_class(diagnosis)
            dirty_queues.add(diagnosis.cluster_queue)
            return
        if previous:
            del self.diagnoses[key]
            self.notable_holders.pop(key, None)
            if entry := build_scale_up_entry(previous):
                del self.diagnoses.scale_ups[entry.key]
                self.pending_queues[entry.cluster_queue].remove_job(entry)
            if previous.cluster_queue and previous.phase != "finished":
                self.pending_queues[previous.cluster_queue].remove_job(previous)
                dirty_queues.add(previous.cluster_queue)
        if diagnosis:
            self.diagnoses[key] = diagnosis
            if entry := build_scale_up_entry(diagnosis):
                self.diagnoses.scale_ups[entry.key] = entry
                self.pending_queues[entry.cluster_queue].add_job(entry)
            if diagnosis.cluster_queue and diagnosis.phase != "finished":
                self.pending_queues[diagnosis.cluster_queue].add_job(diagnosis)
                dirty_queues.add(diagnosis.cluster_queue)
            if diagnosis.phase == "reserved" and (
                diagnosis.evicting or diagnosis.orphan or diagnosis.has_no_pods or not diagnosis.pods_ready
            ):
                self.notable_holders[key] = diagnosis

    def apply_wait_reasons(self, updates: list[WaitReasonsUpdate]) -> None:
        for diagnosis, reasons in updates:
            current = self.diagnoses[diagnosis.key]
            is_job = diagnosis.key in self.diagnoses
            if is_job and reasons != current.wait_reasons:
                self.changed_keys.add(diagnosis.key)
            # An equal value is also replaced by the interned object, because scans compare by identity.
            if reasons is not current.wait_reasons:
                entries = self.diagnoses if is_job else self.diagnoses.scale_ups
                entries[diagnosis.key] = replace(current, wait_reasons=reasons)
                self.pending_queues[diagnosis.cluster_queue].set_wait_reasons(current, reasons)

    def remove_queue(self, name: str) -> None:
        """Forget ClusterQueue `name`, unless jobs still name it."""
        self.pending_queues[name].update_order(self.diagnoses, reported_order=None, front_keys=())
        if self.pending_queues[name].is_empty:
            del self.pending_queues[name]


def _has_same_position(old: JobDiagnosis, new: JobDiagnosis) -> bool:
    return new.phase == "queued" and _get_position_fields(old) == _get_position_fields(new)


def _differs_only_in_worker_waits(old: JobDiagnosis | None, new: JobDiagnosis | None) -> bool:
    """A queue reads only the blocking causes of a dispatched job, and the others change with every worker's event."""
    if not (old and new and old.is_dispatched) or any(cause.blocks for cause in (*old.causes, *new.causes)):
        return False
    return replace(old, causes=new.causes, workers=new.workers) == new
