"""Benchmark kueueui against kubectl on a generated cluster, and print Markdown tables. See docs/performance.md."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from unittest import SkipTest

from bench import explain_benchmark, replay_benchmark
from bench.cluster import build_cluster_parser, run_cluster
from bench.cluster_benchmarks import ClusterBenchmarks
from bench.deployment import DATABASES, Deployment
from bench.interface_benchmarks import InterfaceBenchmarks
from bench.measure import TABLE_HEADER, KubectlBaseline, Measurement
from bench.multikueue.benchmark import measure_multikueue

# In execution order. Benchmarks that modify the cluster run last.
ROWS = (
    *("explain", "replay", "sync", "idle", "lists", "job", "export", "pages", "simulations", "commands"),
    *("usage", "head", "latency", "crowd", "memory", "multikueue"),
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__, parents=[build_cluster_parser()])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=list(DATABASES), help="default: both")
    parser.add_argument(
        "--runs", type=int, default=3, help="runs per slow command; the median is reported (default: %(default)s)"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=60,
        help="duration of each timed row (default: %(default)s)",
    )
    parser.add_argument(
        "--soak", type=float, default=20, metavar="MINUTES", help="duration of the memory row (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.jobs < 500:
        parser.error(f"--jobs must be at least 500, got {options.jobs}")
    return options


def print_table(title: str, measurements: Iterable[Measurement]) -> None:
    print(f"\n### {title}\n\n{TABLE_HEADER}", flush=True)
    for measurement in measurements:
        print(measurement.format_markdown(), flush=True)


def run_benchmarks(options: argparse.Namespace, directory: Path) -> None:
    print(f"{options.jobs:,} jobs, shape `{options.shape}`, seed {options.seed}, {os.cpu_count()} cores")
    if "explain" in options.rows:
        print_table("Without a database", explain_benchmark.measure_explain(options, directory))
    if "replay" in options.rows:
        print_table("Without a cluster", replay_benchmark.measure_replay(options, directory))
    cluster_rows = [row for row in ROWS[2:-1] if row in options.rows]
    options.keep = options.keep or directory
    kubectl_cache: dict[str, float] = {}
    for database in options.databases if cluster_rows else ():
        database_directory = directory / database
        with (
            run_cluster(options, database_directory) as (cluster, plan),
            Deployment(database, cluster, database_directory / "home") as deployment,
        ):
            kubectl = KubectlBaseline(cluster, options.runs, kubectl_cache)
            suites = [
                suite(cluster, plan, deployment, kubectl, options) for suite in (ClusterBenchmarks, InterfaceBenchmarks)
            ]
            methods = (getattr(suite, f"measure_{row}", None) for row in cluster_rows for suite in suites)
            measurements = chain.from_iterable(method() for method in methods if method)
            print_table(DATABASES[database], measurements)
    for database in options.databases if "multikueue" in options.rows else ():
        measurements = measure_multikueue(options, database, directory / f"multikueue-{database}")
        print_table(f"A manager and four workers. {DATABASES[database]}", measurements)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="kueueui-bench-") as temporary_directory:
            run_benchmarks(parse_options(), Path(temporary_directory))
    except SkipTest as error:
        sys.exit(str(error))
