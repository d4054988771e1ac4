"""The storage format of start estimates and their accuracy, and loaders for the simulation's input.

The forecasts of a ClusterQueue are one shared document, so refreshing them rewrites no `Job` row.
"""

import bisect
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import batched

import msgspec
from django.db.models import F, QuerySet, Window
from django.db.models.functions import Coalesce, RowNumber

from kueueui.diagnosis.state.indexer import Indexer
from kueueui.diagnosis.state.topology_cache import get_empty_flavors
from kueueui.mirror.queries import decode_record, get_live_objects
from kueueui.records.estimate import Accuracy, Forecast
from kueueui.records.snapshot import Changes, Coverage
from kueueui.simulation.estimates.accuracy import AccuracyTracker
from kueueui.simulation.estimates.node_model import EmptyFlavors
from kueueui.simulation.estimates.run_times import MAX_RUNS_PER_QUEUE
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob, build_simulated_job
from kueueui.verdicts.models import Job, SharedDocument
from kueueui.verdicts.store.queue_state import load_document_bodies
from kueueui.verdicts.store.serialization import decode_diagnosis

FORECASTS_PREFIX = "forecasts/"
SCORES_PREFIX = "scores/"
_READ_BATCH_SIZE = 500


class StoredForecasts(msgspec.Struct, frozen=True, array_like=True):
    """The forecasts of one ClusterQueue's jobs. Equal forecasts are stored once."""

    ids: bytes = b""  # job row ids, ascending
    forecast_indexes: bytes = b""  # for each id, an index into `forecasts`
    forecasts: tuple[msgspec.Raw, ...] = ()  # decoded on demand, since a page needs few of them

    @staticmethod
    def encode_forecasts(forecasts_by_id: Mapping[int, Forecast]) -> bytes:
        ids = sorted(forecasts_by_id)
        distinct: dict[Forecast, int] = {}
        indexes = array("I", [distinct.setdefault(forecasts_by_id[row_id], len(distinct)) for row_id in ids])
        return msgspec.msgpack.encode((array("q", ids).tobytes(), indexes.tobytes(), list(distinct)))

    def get_forecast(self, row_id: int) -> Forecast | None:
        ids = memoryview(self.ids).cast("q")
        index = bisect.bisect_left(ids, row_id)
        if index == len(ids) or ids[index] != row_id:
            return None
        return _decode_forecast(self.forecasts[memoryview(self.forecast_indexes).cast("I")[index]])


_decode_forecast = msgspec.msgpack.Decoder(Forecast).decode
_decode_forecasts = msgspec.msgpack.Decoder(StoredForecasts).decode


def load_forecasts(queues: Collection[str]) -> dict[str, StoredForecasts]:
    forecasts = dict.fromkeys(queues, StoredForecasts())
    for key, body in load_document_bodies([FORECASTS_PREFIX + name for name in queues]).items():
        forecasts[key.removeprefix(FORECASTS_PREFIX)] = _decode_forecasts(body)
    return forecasts


def get_accuracy(cluster_queue: str) -> Accuracy | None:
    """Return the accuracy of the queue's past estimates, or None if no job with an estimate has started yet."""
    body = SharedDocument.objects.filter(key=SCORES_PREFIX + cluster_queue).values_list("body", flat=True).first()
    return msgspec.msgpack.decode(body, type=AccuracyTracker).compute_accuracy() if body else None


def select_unfinished_jobs(queues: Collection[str]) -> QuerySet[Job]:
    return Job.objects.filter(cluster_queue__in=queues, state__in=["waiting", "blocked", "running"])


def list_latest_run_ids(queues: Collection[str]) -> list[int]:
    """List the row ids of the most recently finished jobs of each ClusterQueue, including deleted jobs."""
    finished = Job.objects.filter(cluster_queue__in=queues, state="finished", started_at__isnull=False)
    recency = Window(RowNumber(), F("cluster_queue"), Coalesce("finished_at", "deleted_at", "changed_at").desc())
    return list(finished.annotate(recency=recency).filter(recency__lte=MAX_RUNS_PER_QUEUE).values_list("id", flat=True))


def iter_job_rows(ids: Iterable[int]) -> Iterator[Job]:
    """Yield the rows with these `ids`, fetched in batches so that no cursor stays open while the caller works."""
    for batch in batched(ids, _READ_BATCH_SIZE, strict=False):
        yield from Job.objects.filter(id__in=batch).only("diagnosis", "deleted_at")


def build_simulated_jobs(rows: Iterable[Job]) -> Iterator[SimulatedJob]:
    return filter(None, (build_simulated_job(decode_diagnosis(row), row.deleted_at) for row in rows))


def iter_latest_runs(queues: Collection[str]) -> Iterator[SimulatedJob]:
    """Yield the most recently finished jobs of each ClusterQueue, from which run times are sampled."""
    return build_simulated_jobs(iter_job_rows(list_latest_run_ids(queues)))


def load_empty_flavors(coverage: Coverage, pause: Callable[[], None]) -> EmptyFlavors:
    """Load the nodes of the flavors that have a Topology. This reads every mirrored pod."""
    indexer = Indexer()
    rows = get_live_objects().filter(kind__in=["ResourceFlavor", "Topology", "Node", "Pod"]).order_by("kind")
    for batch in batched(list(rows.values_list("record", flat=True)), _READ_BATCH_SIZE, strict=False):
        pause()
        indexer.apply_changes(Changes(0, coverage, list(map(decode_record, batch))))
    return get_empty_flavors(indexer.store)
