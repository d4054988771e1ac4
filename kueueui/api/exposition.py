"""Prometheus' text format for gauges and counters. The client library takes 10 µs for each of 10,000 samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from prometheus_client.utils import floatToGoString


@dataclass
class Metric:
    """`name` and `labels` must need no escaping. A counter's `name` has no "_total" suffix."""

    name: str
    help_text: str
    labels: Sequence[str] = ()
    type: Literal["gauge", "counter"] = "gauge"
    samples: list[tuple[Sequence[str], float]] = field(default_factory=list)

    def add_sample(self, label_values: Sequence[str], value: float) -> None:
        self.samples.append((label_values, value))


def _escape_help(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _escape_label_value(value: str) -> str:
    return _escape_help(value).replace('"', r"\"")


def encode_metrics(metrics: Iterable[Metric]) -> bytes:
    """Encode `metrics` as `prometheus_client.generate_latest` does."""
    escape_value, format_value = cache(_escape_label_value), cache(floatToGoString)
    lines = []
    for metric in metrics:
        name = f"{metric.name}_total" if metric.type == "counter" else metric.name
        lines.append(f"# HELP {name} {_escape_help(metric.help_text)}\n# TYPE {name} {metric.type}\n")
        indexes = sorted(range(len(metric.labels)), key=metric.labels.__getitem__)
        pairs = ",".join(f'{metric.labels[index]}="%s"' for index in indexes)
        template = f"{name}{{{pairs}}} %s\n" if pairs else f"{name} %s\n"
        lines += [
            template % (*[escape_value(label_values[index]) for index in indexes], format_value(value))
            for label_values, value in metric.samples
        ]
    return "".join(lines).encode()
