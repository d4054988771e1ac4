"""Backtests: compares estimates with actual start times, on recorded and on simulated traffic."""

import gzip
import json
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pytest

from kueueui.cluster.files import read_history
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.jobs import Job
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.estimates.estimator import Estimator
from tests.estimates.timestamps import map_timestamps
from tests.estimates.traffic import BacktestResult, backtest_runs, compute_metrics, simulate_traffic
from tests.harness import ROOT


def backtest_watch_stream(path, cutoff_count=10):
    """Truncate the watch stream at `cutoff_count` times, and yield a BacktestResult for each job then pending."""
    snapshot, changes = read_history([path])
    submitted_at, started_at, namespaces = {}, {}, {}  # by UID
    for time, record in changes:
        if isinstance(record, Job):
            submitted_at.setdefault(record.uid, time)
            namespaces[record.uid] = record.namespace
            if not record.suspended:
                started_at.setdefault(record.uid, time)
    first, last = min(submitted_at.values()), max(submitted_at.values())
    margin = (last - first) / 200
    for index in range(cutoff_count):
        now = first + (last - first) * (0.3 + 0.7 * index / cutoff_count)
        # A change is a record, or the UID of a deleted object.
        latest_changes = {getattr(change, "uid", change): change for time, change in changes if time <= now}
        records = [change for change in latest_changes.values() if not isinstance(change, str)]
        engine = diagnose_snapshot(Snapshot(records, now, snapshot.coverage))
        estimator = Estimator(engine)
        for uid, start in started_at.items():
            if not submitted_at[uid] + margin < now < start - margin:
                continue
            median_wait = median(
                other_start - submitted_at[other_uid]
                for other_uid, other_start in started_at.items()
                if other_start <= now and namespaces[other_uid] == namespaces[uid]
            )
            estimate = estimator.attach_estimate(engine.diagnoses[uid], engine.render_verdict(uid)).start_estimate
            yield BacktestResult(
                error=abs(estimate.likely.timestamp() - start),
                baseline_error=abs(max(now, submitted_at[uid] + median_wait) - start),
                is_within_range=estimate.earliest.timestamp() <= start <= estimate.latest.timestamp(),
            )


def backtest_recording(output_directory, time_scale=1, cutoff_count=10):
    """Backtest the `traffic` recording, with its durations multiplied by `time_scale`."""
    lines = gzip.decompress((ROOT / "tests/recordings/traffic/watch.jsonl.gz").read_bytes()).splitlines()
    origin = int(json.loads(lines[0])["at"])

    def scale_timestamp(timestamp):
        return origin + (timestamp - origin) * time_scale

    path = Path(output_directory, "stream.jsonl")
    with path.open("w") as stream:
        for event in map(json.loads, lines):
            scaled_event = map_timestamps(event, scale_timestamp) | {"at": scale_timestamp(event["at"])}
            print(json.dumps(scaled_event), file=stream)
    return list(backtest_watch_stream(path, cutoff_count))


def backtest_simulation(seed, interval):
    """Backtest random traffic every `interval` unscaled seconds. The time scale makes its jobs run for hours."""
    runs = simulate_traffic(seed, load=0.8 if seed % 2 else 0.6)
    return list(backtest_runs(runs, range(126, 420, interval), time_scale=1000))


def is_accurate(results):
    relative_error, within_range_ratio = compute_metrics(results)
    return relative_error <= 0.2 and 0.65 <= within_range_ratio <= 0.95


@pytest.mark.parametrize("time_scale", [1, 1000])
def test_estimates_are_accurate_on_recorded_traffic(time_scale, tmp_path):
    results = backtest_recording(tmp_path, time_scale)
    assert is_accurate(results), compute_metrics(results)


def test_estimates_are_accurate_on_simulated_traffic():
    results = [result for seed in range(3) for result in backtest_simulation(seed, interval=70)]
    assert is_accurate(results), compute_metrics(results)


def print_accuracy_report():
    """Print the figures of docs/estimates.md."""
    with TemporaryDirectory() as directory:
        table = {
            f"recorded, {cutoff_count} cutoffs, x{time_scale}": backtest_recording(directory, time_scale, cutoff_count)
            for time_scale, cutoff_count in [(1, 10), (1, 37), (1000, 10)]
        }
    results_by_seed = [backtest_simulation(seed, interval=30) for seed in range(100, 120)]
    table["simulated"] = [result for results in results_by_seed for result in results]
    for name, results in table.items():
        print(
            "{}: {} estimates, error {:.2f}, within range {:.0%}".format(name, len(results), *compute_metrics(results))
        )
    metrics_by_seed = ("{:.2f} {:.0%}".format(*compute_metrics(results)) for results in results_by_seed)
    print("simulated, by seed:", ", ".join(metrics_by_seed))
    print(sum(map(is_accurate, results_by_seed)), "of", len(results_by_seed), "meet both goals")


if __name__ == "__main__":
    print_accuracy_report()
