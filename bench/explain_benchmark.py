"""The benchmark of `kueueui explain --from`, which needs no cluster."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.generate import write_dump
from bench.measure import Measurement, format_value, measure_command
from bench.plan import Plan
from tests.harness import build_product_environment
from tests.harness.dashboard import SCRIPTS_DIRECTORY


def measure_explain(options: argparse.Namespace, directory: Path) -> Iterator[Measurement]:
    dump_path = directory / "dump.json"
    command = [SCRIPTS_DIRECTORY / "kueueui", "explain", "--from", dump_path, "--all", "--format", "json"]
    durations = []
    for job_count in (options.jobs // 10, options.jobs):
        write_dump(Plan(job_count, options.shape, options.seed), dump_path)
        durations.append(measure_command(command, options.runs, env=build_product_environment(directory)))
    small_seconds, full_seconds = durations
    parse_seconds = measure_command(
        [sys.executable, "-c", f"import json; json.load(open({str(dump_path)!r}))"], options.runs
    )
    size = format_value(dump_path.stat().st_size / 2**20, "MiB")
    yield Measurement(
        "`explain --from`",
        full_seconds,
        3 * parse_seconds,
        basis=f"3 times `json.load` of the {size} file, {format_value(parse_seconds)}",
    )
    yield Measurement(
        "The same, against a tenth of the jobs",
        full_seconds / small_seconds,
        12,
        "times",
        f"a tenth takes {format_value(small_seconds)}",
    )
    dump_path.unlink()
