"""The endpoint that exports a filtered job list as CSV or NDJSON."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from operator import attrgetter
from typing import Annotated, Any

from django.http import HttpRequest, StreamingHttpResponse
from ninja.params.functions import Query

from kueueui.accounts.permissions import get_scope
from kueueui.api.downloads import CSV, NDJSON, Format, encode_batch, stream_chunks
from kueueui.api.pagination import MAX_PAGE_SIZE
from kueueui.api.router import ApiRouter, get_filter_parameters
from kueueui.formatting import is_gpu
from kueueui.records.verdict import Verdict
from kueueui.verdicts.queries.filters import FILTERS, SORTS, select_jobs, sort_jobs
from kueueui.verdicts.queries.jobs import load_job_tuples
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_pool import map_in_parallel

router = ApiRouter(tags=["Jobs"])

Sort = Annotated[str, Query(description=f"One of {', '.join(SORTS)}. A leading - reverses the order.")]


def _build_field_getters(*names: str) -> dict[str, Callable[[Verdict], Any]]:
    return {name: attrgetter(name) for name in names}


COLUMNS: dict[str, Callable[[Verdict], Any]] = {
    **_build_field_getters("namespace", "kind", "name", "state", "who"),
    "causes": lambda job: " ".join([cause.code for cause in job.causes]),
    **_build_field_getters("summary", "local_queue", "cluster_queue", "position", "priority", "priority_class"),
    "cpus": lambda job: job.requests.get("cpu", 0),
    "memory_gib": lambda job: round(job.requests.get("memory", 0) / 2**30, 3),
    "gpus": lambda job: sum([quantity for resource, quantity in job.requests.items() if is_gpu(resource)]),
    **_build_field_getters("created_at", "started_at", "finished_at", "deleted_at", "wait_seconds"),
    "likely_start": lambda job: job.start_estimate and job.start_estimate.likely,
    **_build_field_getters("workload", "uid", "outcome", "owner", "sweep"),
    "cluster": attrgetter("cluster"),
}


@router.register_endpoint("GET", "/export", {CSV: str, NDJSON: str}, filters=FILTERS)
def export_jobs(request: HttpRequest, format: Format = "csv", sort: Sort = "") -> StreamingHttpResponse:
    """Export jobs

    The jobs that paging through `/jobs` would give, in the same order unless `sort` is given. NDJSON has a whole
    verdict on each line; CSV has the main fields, with times in UTC. `deleted=include` adds the jobs that have left the
    cluster.
    """
    scope = get_scope(request)
    jobs = select_jobs(scope, get_filter_parameters(request))
    # The ids are read first, so an update cannot repeat a row, and no long read blocks SQLite's WAL checkpoints.
    row_ids = (
        list(sort_jobs(jobs, sort).values_list("id", flat=True)) if sort else sorted(jobs.values_list("id", flat=True))
    )
    batches = list(batched(row_ids, MAX_PAGE_SIZE, strict=False))
    return stream_chunks("jobs", format, map_in_parallel(partial(_create_encoder, scope, format), batches), COLUMNS)


def _create_encoder(scope: Scope, file_format: Format) -> Callable[[Sequence[int]], bytes]:
    """Return a function that encodes the jobs with the given row ids."""
    reader = VerdictReader(scope, is_brief=file_format == "csv")
    return lambda row_ids: encode_batch(file_format, reader.render_verdicts(load_job_tuples(scope, row_ids)), COLUMNS)
