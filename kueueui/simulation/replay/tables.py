"""Formats a ReplayResult as a table, which the terminal, Markdown and the page share."""

from collections.abc import Callable

from kueueui.formatting import format_count, format_duration, format_number, is_gpu
from kueueui.records.replay import QueueComparison, QueueOutcome, ReplayResult
from kueueui.simulation.check.tables import Table


def build_replay_table(result: ReplayResult) -> Table:
    """Each cell gives the present setup's value, and the changed one's if that differs."""
    has_gpus = any(
        is_gpu(name) for queue in result.queues for name in (*queue.unchanged.hours, *queue.unchanged.idle_hours)
    )
    unit = "GPU-hours" if has_gpus else "CPU-hours"

    def format_hours(hours: dict[str, float]) -> str:
        total = sum(value for name, value in hours.items() if is_gpu(name) == has_gpus)
        return format_number(total, 0 if total >= 100 else 1 if total >= 1 else 2)

    columns: dict[str, Callable[[QueueOutcome], str]] = {
        "Jobs": lambda outcome: format_number(outcome.job_count),
        "Median wait": lambda outcome: _format_wait(outcome.median_wait),
        "90th percentile": lambda outcome: _format_wait(outcome.p90_wait),
        "Not started": lambda outcome: format_number(outcome.unstarted_count),
        unit: lambda outcome: format_hours(outcome.hours),
        "Preemptions": lambda outcome: format_number(outcome.preemption_count),
        f"Idle {unit}": lambda outcome: format_hours(outcome.idle_hours),
    }

    def build_row(queue: QueueComparison) -> list[str]:
        outcomes = [queue.unchanged, *([queue.changed] if queue.changed else [])]
        cells = (" to ".join(dict.fromkeys(map(format_cell, outcomes))) for format_cell in columns.values())
        real_wait = f"{_format_wait(queue.recorded.median_wait)}, {_format_wait(queue.recorded.p90_wait)}"
        return [queue.cluster_queue, *cells, real_wait if queue.is_accurate else f"{real_wait} (not reproduced)"]

    duration = format_duration((result.end - result.start).total_seconds())
    title = f"Replay of {format_count(result.job_count, 'job')} over {duration}"
    return Table(title, ["ClusterQueue", *columns, "Real median and 90th"], list(map(build_row, result.queues)))


def _format_wait(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)
