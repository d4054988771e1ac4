"""The sync step that samples each queue's load, downsamples old samples and deletes expired ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, groupby, pairwise

import msgspec
from django.db import transaction
from django.db.models import Count, Exists, OuterRef, Subquery

from kueueui.diagnosis.queues.fair_shares import iter_queue_shares
from kueueui.mirror import status
from kueueui.mirror.lease import LeaseHandle
from kueueui.records.base import FlavorResourceQuantities, FrozenStruct, Timestamp
from kueueui.verdicts.models import Job, Progress, Sample, SamplingInterval, Series
from kueueui.verdicts.store.queue_state import load_shared_state
from kueueui.verdicts.store.samples import (
    INFINITE_SHARE,
    PENDING_PREFIX,
    QUOTA_PREFIX,
    RANGES,
    SAMPLE_INTERVAL_SECONDS,
    SHARE_KEY,
    USED_PREFIX,
    Levels,
    decode_levels,
    encode_levels,
    get_retention_cutoff,
)

type _SeriesKey = tuple[str, str, str]  # the values of _SERIES_KEY_COLUMNS
_SERIES_KEY_COLUMNS = ("tenant", "local_queue", "cluster_queue")
_EMPTY_LEVELS = "{}"
_MAX_GAP_SECONDS = 4 * SAMPLE_INTERVAL_SECONDS  # a longer gap starts a new SamplingInterval
_SERIES_BATCH_SIZE = 100  # keeps transactions short, so that the verdict writer is not blocked


class _DiagnosisUsage(FrozenStruct, frozen=True):
    """The one field of a JobDiagnosis that sampling needs. Decoding only this field is several times faster."""

    usage: FlavorResourceQuantities = ()


_decode_usage = msgspec.json.Decoder(_DiagnosisUsage).decode


def sample_history(lease: LeaseHandle) -> None:
    """Record a sample, unless the mirror is not synced or its Workloads are stale."""
    mirror = status.get_current_status()
    if mirror.synced and "Workload" not in mirror.coverage.stale:
        # A replayed file has no gaps, however far apart its timestamps are.
        is_file = mirror.coverage.from_file
        record_samples(mirror.now, lease.verify_ownership, continuous=is_file, prunes_samples=not is_file)


def find_last_sample_time() -> Timestamp | None:
    """Return when the cluster was last sampled. Unlike the mirror's times, this is also in a restored backup."""
    return SamplingInterval.objects.values_list("end", flat=True).last()


def record_samples(
    now: Timestamp, guard: Callable[[], None] = lambda: None, continuous: bool = False, prunes_samples: bool = True
) -> None:
    """Write a sample for each series that changed. With `continuous`, the time since the last call is never a gap.

    `prunes_samples` also downsamples and deletes old samples, which is not worth its time in a temporary database.
    """
    revisions = Progress.objects.values_list("revision", flat=True)
    last_interval = SamplingInterval.objects.annotate(current_revision=Subquery(revisions[:1])).last()
    if last_interval and now < last_interval.end:
        return  # this host's clock is behind that of the previous sampler
    revision = last_interval.current_revision if last_interval else revisions.first()
    cleanup_period = RANGES["day"].step_seconds
    if prunes_samples and last_interval and now // cleanup_period > last_interval.end // cleanup_period:
        _downsample_aged_samples(last_interval.end, now, guard)
        _delete_expired_samples(now, guard)
    changed_series = _build_changed_series() if not last_interval or revision != last_interval.revision else []
    with _begin_transaction(guard):
        Series.objects.bulk_create(
            changed_series, update_conflicts=True, unique_fields=_SERIES_KEY_COLUMNS, update_fields=["levels"]
        )
        Sample.objects.bulk_create(Sample(series=series, at=now, levels=series.levels) for series in changed_series)
        if last_interval and (continuous or now - last_interval.end <= _MAX_GAP_SECONDS):
            SamplingInterval.objects.filter(id=last_interval.id).update(end=now, revision=revision or 0)
        else:
            SamplingInterval.objects.create(start=now, end=now, revision=revision or 0)


@contextmanager
def _begin_transaction(guard: Callable[[], None]) -> Iterator[None]:
    with transaction.atomic():
        guard()
        yield


def _compute_current_levels() -> dict[_SeriesKey, Levels]:
    levels: dict[_SeriesKey, Levels] = defaultdict(lambda: defaultdict(float))
    pending_jobs = Job.objects.filter(deleted_at=None, state__in=["blocked", "waiting"])
    pending_counts = pending_jobs.values_list(*_SERIES_KEY_COLUMNS, "cause").annotate(Count("id"))
    for tenant, local_queue, cluster_queue, cause, job_count in pending_counts:
        levels[tenant, local_queue, cluster_queue][PENDING_PREFIX + cause] += job_count
        levels["", "", cluster_queue][PENDING_PREFIX + cause] += job_count
    reserved_jobs = Job.objects.filter(phase="reserved").values_list(*_SERIES_KEY_COLUMNS, "diagnosis")
    for tenant, local_queue, cluster_queue, diagnosis_json in reserved_jobs:
        for (flavor, resource), quantity in _decode_usage(diagnosis_json).usage:
            levels[tenant, local_queue, cluster_queue][f"{USED_PREFIX}{flavor}/{resource}"] += quantity / 1000
    shared_state = load_shared_state()
    for cluster_queue, share in iter_queue_shares(shared_state):
        levels["", "", cluster_queue][SHARE_KEY] = INFINITE_SHARE if share is None else share
    for cluster_queue, queue_state in shared_state.queues.items():
        for quota in queue_state.quotas:
            flavor_resource = "/".join(quota.flavor_resource)
            levels["", "", cluster_queue][USED_PREFIX + flavor_resource] = quota.used / 1000
            levels["", "", cluster_queue][QUOTA_PREFIX + flavor_resource] = quota.nominal / 1000
    # Jobs with neither a LocalQueue nor a ClusterQueue have no series.
    return {key: values for key, values in levels.items() if key[1] or key[2]}


def _build_changed_series() -> list[Series]:
    rows = Series.objects.exclude(levels=_EMPTY_LEVELS).values_list(*_SERIES_KEY_COLUMNS, "levels")
    previous = {row[:-1]: row[-1] for row in rows}
    current = dict.fromkeys(previous, _EMPTY_LEVELS)
    current |= {key: encode_levels(levels) for key, levels in _compute_current_levels().items()}
    return [
        Series(tenant=tenant, local_queue=local_queue, cluster_queue=cluster_queue, levels=levels_json)
        for (tenant, local_queue, cluster_queue), levels_json in current.items()
        if levels_json != previous.get((tenant, local_queue, cluster_queue), _EMPTY_LEVELS)
    ]


def _downsample_aged_samples(previous_run_at: Timestamp, now: Timestamp, guard: Callable[[], None]) -> None:
    """Reduce the samples that aged out of a range since `previous_run_at` to two per step of the next longer range."""
    for shorter_range, longer_range in pairwise(RANGES.values()):
        step_seconds = longer_range.step_seconds
        start = (previous_run_at - shorter_range.seconds) // step_seconds * step_seconds
        end = (now - shorter_range.seconds) // step_seconds * step_seconds
        aged_samples = Sample.objects.filter(at__gte=start, at__lt=end)
        dense_series = aged_samples.values("series").annotate(sample_count=Count("id")).filter(sample_count__gt=2)
        for series_ids in batched(dense_series.values_list("series", flat=True), _SERIES_BATCH_SIZE, strict=False):
            batch = aged_samples.filter(series__in=series_ids)
            merged_samples = _merge_by_step(batch.order_by("series", "at", "id"), step_seconds)
            with _begin_transaction(guard):
                batch.delete()
                Sample.objects.bulk_create(merged_samples)


def _merge_by_step(samples: Iterable[Sample], step_seconds: int) -> list[Sample]:
    groups = groupby(samples, lambda sample: (sample.series_id, sample.at // step_seconds))
    return [sample for _, group in groups for sample in _merge_samples(list(group))]


def _merge_samples(samples: list[Sample]) -> list[Sample]:
    """Replace all but the last of `samples` with their time-weighted mean, which preserves the mean of the step."""
    first, last = samples[0], samples[-1]
    if first.at == last.at:
        return [last]
    means: Counter[str] = Counter()
    for sample, next_sample in pairwise(samples):
        weight = (next_sample.at - sample.at) / (last.at - first.at)
        means.update({key: value * weight for key, value in decode_levels(sample.levels).items()})
    first.levels = encode_levels(means)
    return [first, last]


def _delete_expired_samples(now: Timestamp, guard: Callable[[], None]) -> None:
    cutoff = get_retention_cutoff(now)
    expired = Sample.objects.filter(at__lt=cutoff)
    retained = Sample.objects.filter(series=OuterRef("id"), at__gte=cutoff)
    latest_interval_id = Subquery(SamplingInterval.objects.order_by("-id").values("id")[:1])
    with _begin_transaction(guard):
        # Keep each series' last sample before the cutoff: it is the initial value of the retained period.
        expired.filter(Exists(expired.filter(series=OuterRef("series"), at__gt=OuterRef("at")))).delete()
        Series.objects.filter(~Exists(retained), levels=_EMPTY_LEVELS).delete()
        SamplingInterval.objects.filter(end__lt=cutoff).exclude(id=latest_interval_id).delete()
