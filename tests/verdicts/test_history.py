import random
from collections import Counter

import pytest

from kueueui.records.snapshot import Changes
from kueueui.verdicts.models import Job, Progress, Sample, Series
from kueueui.verdicts.queries.history import get_history
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from kueueui.verdicts.store.history_sampler import record_samples
from kueueui.verdicts.store.samples import DAY, HOUR, RANGES
from kueueui.verdicts.store.serialization import decode_diagnosis
from tests.stored import read_recording, store_snapshot

pytestmark = pytest.mark.django_db
MIDNIGHT = 20000 * DAY
VISION, SPEECH = Scope({"vision": "vision-uid"}), Scope({"speech": "speech-uid"})


def create_job_row(namespace="vision", **columns):
    required_columns = {
        "priority": 0,
        "cpus": 0,
        "gpus": 0,
        "created_at": 1,
        "changed_at": 1,
        "revision": 0,
        "fingerprint": 0,
    }
    defaults = {
        "local_queue": "main",
        "cluster_queue": "pool",
        "state": "waiting",
        "cause": "quota-in-use",
        "diagnosis": "{}",
    }
    identity = {"key": str(Job.objects.count()), "namespace": namespace, "tenant": f"{namespace}-uid"}
    return Job.objects.create(**required_columns | defaults | identity | columns)


def create_admission(namespace="vision", *, started_at, wait, **columns):
    job = create_job_row(namespace, state="running")
    copied_columns = {name: getattr(job, name) for name in ("tenant", "local_queue", "cluster_queue", "priority")}
    times = {"queued_at": started_at - wait, "reserved_at": started_at, "started_at": started_at}
    return job.admissions.create(workload_uid=job.key, is_first=True, **copied_columns | times | columns)


def sample_pending_jobs(timestamp, continuous=True, **counts):
    Job.objects.all().delete()
    for namespace, count in counts.items():
        for _ in range(count):
            create_job_row(namespace)
    Progress.objects.update_or_create(pk=1, defaults={"revision": int(timestamp)})
    record_samples(timestamp, continuous=continuous)


def get_pending_means(scope, range_name, now, local_queue=""):
    return get_history(scope, range_name, now, "pool", local_queue).pending.get("quota-in-use")


def test_sample_matches_quota_and_pending_jobs_of_recording():
    snapshot = read_recording()
    engine = store_snapshot(snapshot).engine
    record_samples(snapshot.now)
    assert any(quota.used for queue_state in engine.shared_state.queues.values() for quota in queue_state.quotas)
    for name, queue_state in engine.shared_state.queues.items():
        history = get_history(ALL_NAMESPACES, "hour", snapshot.now, name)
        assert {(usage.flavor, usage.resource): (usage.used[-1], usage.nominal[-1]) for usage in history.use} == {
            quota.flavor_resource: (quota.used / 1000, quota.nominal / 1000)
            for quota in queue_state.quotas
            if quota.used or quota.nominal
        }
        stuck_rows = Job.objects.filter(cluster_queue=name, state__in=["blocked", "waiting"])
        assert {code: values[-1] for code, values in history.pending.items()} == Counter(
            row.cause for row in stuck_rows
        )


def test_local_queue_usage_drops_to_zero_when_jobs_are_deleted():
    snapshot = read_recording()
    writer = store_snapshot(snapshot)
    row = Job.objects.filter(state="running").exclude(cluster_queue="").first()
    diagnoses = map(decode_diagnosis, Job.objects.filter(tenant=row.tenant, local_queue=row.local_queue))
    cores = sum(dict(diagnosis.requests)["cpu"] for diagnosis in diagnoses if diagnosis.phase == "reserved") / 1000
    record_samples(snapshot.now)
    later = (snapshot.now // 60 + 1) * 60
    removed = [record.uid for record in snapshot.records if record.namespace == row.namespace]
    writer.apply(Changes(later, snapshot.coverage, removed=removed))
    record_samples(later)
    history = get_history(Scope({row.namespace: row.tenant}), "hour", later, row.cluster_queue, row.local_queue)
    assert [usage.used[-2:] for usage in history.use if usage.resource == "cpu" and usage.used[-2]] == [[cores, 0]]


def test_step_value_is_time_weighted_mean():
    sample_pending_jobs(MIDNIGHT, vision=4)
    sample_pending_jobs(MIDNIGHT + 75, vision=8)
    sample_pending_jobs(MIDNIGHT + 180)
    assert get_pending_means(ALL_NAMESPACES, "hour", MIDNIGHT + 180)[-5:] == [None, 4, 7, 8, 0]


def test_sample_before_range_sets_initial_value():
    sample_pending_jobs(MIDNIGHT, vision=3)
    record_samples(MIDNIGHT + 5 * HOUR, continuous=True)
    assert get_pending_means(VISION, "hour", MIDNIGHT + 5 * HOUR) == [3] * 60


def test_steps_without_sampling_are_none():
    sample_pending_jobs(MIDNIGHT, continuous=False, vision=2)
    record_samples(MIDNIGHT + 300)
    assert get_pending_means(ALL_NAMESPACES, "hour", MIDNIGHT + 300)[-6:] == [2, None, None, None, None, 2]


def test_history_is_restricted_to_scope():
    sample_pending_jobs(MIDNIGHT, vision=2, speech=5)
    scopes = ALL_NAMESPACES, VISION, SPEECH, Scope({**VISION.tenants, **SPEECH.tenants})
    assert [get_pending_means(scope, "day", MIDNIGHT)[-1] for scope in scopes] == [7, 2, 5, 7]
    assert get_pending_means(VISION, "day", MIDNIGHT, "main")[-1] == 2
    assert get_pending_means(VISION, "day", MIDNIGHT, "other") is None
    assert get_pending_means(Scope({"vision": "a-later-namespace-of-that-name"}), "day", MIDNIGHT) is None


def test_only_changed_series_are_sampled(django_assert_max_num_queries):
    sample_pending_jobs(MIDNIGHT, vision=2, speech=5)
    sample_pending_jobs(MIDNIGHT + 30, vision=2, speech=6)
    assert sorted(Sample.objects.filter(at=MIDNIGHT + 30).values_list("series__tenant", flat=True)) == [
        "",
        "speech-uid",
    ]
    with django_assert_max_num_queries(4):  # includes two savepoint statements
        record_samples(MIDNIGHT + 60)
    assert Sample.objects.count() == 5


def test_downsampling_preserves_means_of_longer_ranges():
    rng, end = random.Random(7), MIDNIGHT + 2 * HOUR
    for timestamp in range(MIDNIGHT, end, 100):
        sample_pending_jobs(timestamp, vision=rng.randrange(4))
    record_samples(end, continuous=True)
    day = get_pending_means(VISION, "day", end + 6 * HOUR)
    record_samples(end + 6 * HOUR, continuous=True)
    assert Sample.objects.filter(series__tenant="vision-uid").count() <= 2 * 2 * HOUR // RANGES["day"].step_seconds
    assert get_pending_means(VISION, "day", end + 6 * HOUR)[-33:-25] == pytest.approx(day[-33:-25], abs=0.01)
    assert any(day[-33:-25])
    week = get_pending_means(VISION, "week", end)[-2]
    record_samples(end + 3 * DAY, continuous=True)
    assert Sample.objects.filter(series__tenant="vision-uid").count() == 2
    assert get_pending_means(VISION, "week", end)[-2] == pytest.approx(week, abs=0.01)


def test_samples_older_than_retention_period_are_deleted(settings):
    settings.KUEUEUI_RETENTION_DAYS = 2
    sample_pending_jobs(MIDNIGHT, vision=1, speech=1)
    sample_pending_jobs(MIDNIGHT + HOUR, vision=2)
    record_samples(MIDNIGHT + 3 * DAY, continuous=True)
    assert sorted(Series.objects.values_list("tenant", flat=True)) == ["", "vision-uid"]
    assert Sample.objects.count() == 2
    assert get_pending_means(VISION, "month", MIDNIGHT + 3 * DAY)[-10:] == [None] + [2] * 9


def test_waits_and_preemptions_are_bucketed_by_timestamp():
    for wait in range(10, 100, 10):
        create_admission(started_at=MIDNIGHT - 30, wait=wait, ended_at=MIDNIGHT)
    create_admission(started_at=MIDNIGHT - 30, wait=100, evicted_at=MIDNIGHT - 90, eviction_reason="Preempted")
    create_admission("speech", started_at=MIDNIGHT, wait=1000)
    create_admission(started_at=MIDNIGHT - 2 * HOUR, wait=5)
    vision_history, speech_history = (get_history(scope, "hour", MIDNIGHT, "pool") for scope in (VISION, SPEECH))
    assert [(waits.started, waits.median, waits.p90) for waits in vision_history.waits[-2:]] == [
        (10, 55, 90),
        (0, None, None),
    ]
    assert (vision_history.preemptions[-3:], sum(speech_history.preemptions)) == ([1, 0, 0], 0)
    assert get_history(ALL_NAMESPACES, "hour", MIDNIGHT, "pool").overall_waits.started == 11
