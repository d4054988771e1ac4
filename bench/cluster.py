"""Run a generated cluster on a real kube-apiserver, until interrupted."""

import argparse
import base64
import http.client
import json
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path

from bench.generate import build_plan_parser, iter_objects
from bench.manifests import KUEUE_API_VERSION
from bench.plan import Plan
from tests.harness import Cluster

_ETCD_BATCH_SIZE = 128  # etcd's default --max-txn-ops
_OTHER_KINDS = {("v1", "Event")} | {
    (KUEUE_API_VERSION, kind) for kind in ("AdmissionCheck", "MultiKueueCluster", "MultiKueueConfig")
}


def get_cache_directory(options: argparse.Namespace, directory: Path, prefix: str = "") -> Path:
    return (options.keep or directory) / f"{prefix}{options.shape}-{options.jobs}-{options.seed}"


def load_plan(options: argparse.Namespace, cache_directory: Path) -> Plan:
    """Return the plan of the data in `cache_directory`, whose timestamps are relative to its first run."""
    if not (time_file := cache_directory / "now").exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        time_file.write_text(str(int(time.time())))
    return Plan(options.jobs, options.shape, options.seed, int(time_file.read_text()))


@contextmanager
def run_cluster(options: argparse.Namespace, directory: Path) -> Iterator[tuple[Cluster, Plan]]:
    """Yield a running cluster and its plan."""
    cache_directory = get_cache_directory(options, directory)
    plan = load_plan(options, cache_directory)
    with run_loaded_cluster(iter_objects(plan), cache_directory, directory) as cluster:
        yield cluster, plan


@contextmanager
def run_loaded_cluster(objects: Iterable[dict], cache_directory: Path, directory: Path) -> Iterator[Cluster]:
    """Yield a running cluster with `objects`. etcd uses a copy of the cached data, so runs are independent."""
    if not (cache_directory / "etcd").exists():
        print(f"Loading {cache_directory.name}", file=sys.stderr)
        _populate_etcd(objects, directory / "loading", cache_directory)
    shutil.copytree(cache_directory / "etcd", directory / "cluster/etcd")
    print(f"Starting the API server of {cache_directory.name}", file=sys.stderr)
    cluster = Cluster(directory / "cluster")
    try:
        cluster.start()
        _wait_for_caches(cluster)
        yield cluster
    finally:
        cluster.stop()


def _wait_for_caches(cluster: Cluster) -> None:
    """Wait until the watch caches are initialized. Until then, the API server is under load and rejects watches."""
    with cluster.create_session() as session:
        for kind in (("v1", "Pod"), ("batch/v1", "Job"), (KUEUE_API_VERSION, "Workload")):
            watch_url = f"{cluster.url}{cluster.get_collection_path(*kind)}?watch=1&resourceVersion=1&timeoutSeconds=1"
            cluster.apiserver.wait_until(lambda watch_url=watch_url: session.get(watch_url).ok, timeout=1800)


def _populate_etcd(objects: Iterable[dict], directory: Path, cache_directory: Path) -> None:
    """Write directly to etcd, which is much faster than the API and preserves UIDs, timestamps and statuses."""
    with Cluster(directory) as cluster:
        kinds = {(item["apiVersion"], item["kind"]) for item in iter_objects(Plan(500, "hard"))} | _OTHER_KINDS
        prefixes = {kind: _get_key_prefix(cluster.get_collection_path(version, kind)) for version, kind in kinds}
        cluster.stop_apiserver()
        etcd = http.client.HTTPConnection(cluster.etcd_url.removeprefix("http://"))
        put_requests = (_build_put_request(prefixes[item["kind"]], item) for item in objects)
        for batch in batched(put_requests, _ETCD_BATCH_SIZE, strict=False):
            etcd.request("POST", "/v3/kv/txn", json.dumps({"success": batch}))
            response = json.load(etcd.getresponse())
            if not response.get("succeeded"):
                raise RuntimeError(f"etcd transaction with {len(batch)} puts failed: {response}")
        cluster.etcd.stop(signal.SIGTERM)
        cache_directory.mkdir(parents=True, exist_ok=True)
        shutil.move(directory / "etcd", cache_directory / "etcd")


def _get_key_prefix(collection_path: str) -> str:
    *_, group, _, plural = collection_path.split("/")
    if group == "kueue.x-k8s.io":
        return f"/registry/{group}/{plural}"
    return f"/registry/{'minions' if plural == 'nodes' else plural}"


def _build_put_request(prefix: str, item: dict) -> dict:
    key = "/".join(filter(None, (prefix, item["metadata"].get("namespace"), item["metadata"]["name"])))
    pair = {"key": key, "value": json.dumps(item, separators=(",", ":"))}
    return {"requestPut": {part: base64.b64encode(text.encode()).decode() for part, text in pair.items()}}


def build_cluster_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, parents=[build_plan_parser()])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="cache the generated etcd data in DIR for later runs")
    return parser


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.cluster", description=__doc__, parents=[build_cluster_parser()]
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as directory,
        run_cluster(options, Path(directory)) as (cluster, _),
    ):
        print(f"export KUBECONFIG={cluster.write_kubeconfig()}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
