"""Reads the MultiKueue workers of `--worker` for `explain`, `check` and `serve --from`."""

import argparse
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from msgspec.structs import replace

from kueueui.cli.errors import CommandError
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.files import read_snapshot
from kueueui.cluster.files.single_cluster import PERMANENT_NAMESPACES
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.multikueue.export import export_snapshot
from kueueui.formatting import format_quoted_list
from kueueui.records.base import Record
from kueueui.records.multikueue import CopyEstimate, MultiKueueCluster
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Verdict, WorkerVerdict
from kueueui.simulation.estimates.estimator import Estimator
from kueueui.simulation.estimates.workers import attach_worker_progress
from kueueui.terminal import print_diagnostic
lazy from kueueui.cli import cluster_reader, options
lazy from kueueui.cluster.kueue_config import KueueConfigReader
lazy from kueueui.cluster.snapshot_reader import SnapshotReader
lazy from kueueui.cluster.worker_client import get_worker_client


class DiagnosedWorker:
    def __init__(self, snapshot: Snapshot, has_competing_workloads: bool = False) -> None:
        self.snapshot = snapshot
        self.engine = diagnose_snapshot(snapshot)
        self._estimator = Estimator(self.engine, snapshot.deleted_records, has_competing_workloads)

    def find_progress(self, namespace: str, workload: str) -> tuple[int | None, CopyEstimate | None]:
        if (key := self._keys_by_workload.get((namespace, workload))) is None:
            return None, None
        verdict = self._estimator.attach_estimate(self.engine.diagnoses[key], self.engine.render_verdict(key))
        return verdict.position, CopyEstimate(verdict.start_estimate, verdict.estimate_basis)

    @cached_property
    def _keys_by_workload(self) -> dict[tuple[str, str], str]:
        return {(job.namespace, job.workload): key for key, job in self.engine.diagnoses.items()}


class WorkerSet:
    """The workers that could be read, by name."""

    def __init__(self, workers: Mapping[str, DiagnosedWorker]) -> None:
        self.by_name = workers

    def export_records(self) -> list[Record]:
        return [
            record
            for name, worker in self.by_name.items()
            for record in export_snapshot(name, worker.snapshot, worker.engine)
        ]

    def extend_snapshot(self, manager: Snapshot) -> Snapshot:
        return replace(manager, records=[*manager.records, *self.export_records()]) if self.by_name else manager

    def attach_progress[VerdictT: Verdict](self, verdict: VerdictT) -> VerdictT:
        return attach_worker_progress(verdict, self._find_progress)

    def _find_progress(
        self, row: WorkerVerdict, namespace: str, workload: str
    ) -> tuple[int | None, CopyEstimate | None]:
        worker = self.by_name.get(row.cluster)
        return worker.find_progress(namespace, workload) if worker else (None, None)


def read_workers(
    arguments: argparse.Namespace, manager: Snapshot, namespaces: Collection[str] | None = None
) -> WorkerSet:
    """Read a file for each worker if `--from` is given, or else its cluster, limited to `namespaces` if not None."""
    if not (paths := options.parse_workers(arguments)):
        return WorkerSet({})
    _validate_names(paths, manager)
    workers: dict[str, DiagnosedWorker] = {}
    if arguments.files:
        at = getattr(arguments, "at", None)
        workers = {name: DiagnosedWorker(read_snapshot([path], at, is_worker=True)) for name, path in paths.items()}
    else:
        with ThreadPoolExecutor(len(paths)) as pool:
            futures = {name: pool.submit(_read_cluster, name, path, namespaces) for name, path in paths.items()}
        workers = {name: worker for name, future in futures.items() if (worker := future.result())}
    manager_uids = _collect_identifying_uids(manager)
    for name, worker in workers.items():
        if not manager_uids.isdisjoint(_collect_identifying_uids(worker.snapshot)):
            raise CommandError(f"--worker {name}: {paths[name]} is the manager, and not one of its workers.")
    return WorkerSet(workers)


def _read_cluster(name: str, kubeconfig: str, namespaces: Collection[str] | None) -> DiagnosedWorker | None:
    """An invalid kubeconfig is an error. A worker that is down is not: that may be what the user is asking about."""
    client = get_worker_client(name, kubeconfig)
    try:
        reader = SnapshotReader(client, KueueConfigReader(client, is_worker=True))
        if namespaces is None:
            cluster_reader.read_cluster(reader)
        else:
            cluster_reader.read_namespaces(reader, namespaces)
    except ClusterError as error:
        print_diagnostic(f'kueueui: Could not read the worker "{name}". {error}')
        return None
    return DiagnosedWorker(reader.build_snapshot(), reader.has_competing_workloads)


def _validate_names(names: Collection[str], manager: Snapshot) -> None:
    known_names = sorted(record.name for record in manager.records if isinstance(record, MultiKueueCluster))
    if known_names and (unknown := next((name for name in names if name not in known_names), None)):
        raise CommandError(
            f"--worker {unknown}: the manager has no such MultiKueueCluster. It has {format_quoted_list(known_names)}."
        )


def _collect_identifying_uids(snapshot: Snapshot) -> set[str]:
    return {
        record.uid
        for record in snapshot.records
        if record.created_at
        and (record.kind == "MultiKueueCluster" or (record.kind == "Namespace" and record.name in PERMANENT_NAMESPACES))
    }
