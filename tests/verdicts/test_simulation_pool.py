"""The pool's processes, and the state that its server keeps between simulations."""

import json
import os
import random
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from kueueui.cluster.files import read_manifests
from kueueui.mirror.models import MirrorState
from kueueui.mirror.store import open_batch
from kueueui.records.snapshot import Changes, Snapshot
from kueueui.simulation.check.runner import run_sandbox_check
from kueueui.verdicts.sandbox import SandboxLoader, SandboxRequest, build_sandbox
from tests.builders import NOW, build_job, build_local_queue, build_pod_set, build_records, build_workload
from tests.capacity.clusters import build_gpu_node, build_gpu_pool, build_placed_workload
from tests.harness import ROOT, get_recording_path, wait_until
from tests.scheduler.test_agreement import QUEUES, generate_case
from tests.stored import store_snapshot


def generate_objects(seed, rng):
    """Return the objects that always exist, those that come and go, and the input of a check."""
    if seed % 3:
        objects, manifest = generate_case(seed)
        pending = [
            build_workload(f"pending-{index}", build_pod_set(gpu=rng.choice([1, 4, 8])), queue=queue, age=index)
            for index, queue in enumerate(rng.choices(QUEUES, k=8))
        ]
        queue = next(item for item in objects if item["kind"] == "ClusterQueue")
        drained = queue | {"spec": queue["spec"] | {"stopPolicy": "HoldAndDrain"}}
        return objects[:3], [*objects[3:], *pending], rng.choice([[manifest], [drained, manifest]])
    holders = [build_placed_workload(f"holder-{index}", index, rng.choice([2, 8])) for index in range(4)]
    fixed = [*build_gpu_pool(), build_local_queue(), *map(build_gpu_node, range(4))]
    return fixed, [*holders, build_gpu_node(4)], [build_job("next", build_pod_set(gpu=8))]


@pytest.mark.parametrize("seed", range(12))
def test_loader_that_followed_changes_equals_a_new_one(db, seed):
    rng = random.Random(seed)
    fixed, variable, manifests = generate_objects(seed, rng)
    request = SandboxRequest(read_manifests(json.dumps(manifests).encode(), "input").records)
    snapshot, records = Snapshot(build_records(*fixed), NOW), build_records(*variable)
    writer, loader = store_snapshot(snapshot), SandboxLoader()
    MirrorState.objects.update(stopped_at=NOW)
    for _ in range(3):
        present = [record for record in records if rng.random() < 0.85]
        removed = [record.uid for record in records if record not in present]
        with open_batch() as batch:
            batch.upsert_records(present)
            batch.delete_records(removed)
        writer.apply(Changes(NOW, snapshot.coverage, present, removed))
        loader.load_trees(rng.choice([request, request, SandboxRequest()]))

    sandboxes = loader.build_sandbox(loader.load_trees(request), lambda: None), build_sandbox(request)
    followed, fresh = sandboxes
    assert fresh.engine.diagnoses.items() <= followed.engine.diagnoses.items()
    assert followed.engine.diagnoses.items() <= writer.engine.diagnoses.items()
    followed_result, fresh_result = map(partial(run_sandbox_check, manifests=request.changed), sandboxes)
    assert followed_result == fresh_result


def read_parent_pid(pid):
    """Return None if the process has exited."""
    try:
        state, parent_pid, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else int(parent_pid)


def test_pool_replaces_a_killed_server(serve):
    dashboard = serve("--from", get_recording_path("defaults"))

    def post_check():
        response = dashboard.post("/api/v1/check", json=build_job())
        assert response.status_code == 200, response.text
        return response.json()

    initial_pids = set(dashboard.list_pids())
    expected = post_check()
    assert post_check() == expected
    [server_pid] = [pid for pid in set(dashboard.list_pids()) - initial_pids if read_parent_pid(pid) in initial_pids]
    wait_until(lambda: set(dashboard.list_pids()) - initial_pids - {server_pid})
    pool_pids = set(dashboard.list_pids()) - initial_pids
    os.kill(server_pid, signal.SIGKILL)
    wait_until(lambda: not any(map(read_parent_pid, pool_pids)))
    assert post_check() == expected


POOL_SCRIPT = """
import os, socket, time
from pathlib import Path
from kueueui.drivers import bootstrap
bootstrap.set_up_for_file(Path.cwd(), "file")
bootstrap.migrate_database()
from kueueui.drivers.processes import run_in_processes
from kueueui.verdicts import simulation_pool
from kueueui.verdicts.sandbox import SandboxRequest
from kueueui.verdicts.simulation_limits import Deadline

def get_process_ids(sandbox):
    return os.getpid(), os.getppid()

def hang_forever(sandbox):
    Path("pid").write_text(str(os.getpid()))
    time.sleep(1000)

def raise_error(sandbox):
    raise ValueError

def simulate(function, timeout=60):
    try:
        return simulation_pool.run_simulation(function, SandboxRequest(), Deadline(time.monotonic() + timeout))
    except Exception as error:
        return type(error).__name__

def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False

def create_labeler():
    def label_item(item):
        if os.getpid() == web_pid:
            return f"{item}-web".encode()
        return f"{item}-pool".encode() if item < 5 else os._exit(1)
    return label_item

def map_items():
    return simulation_pool.map_in_parallel(create_labeler, range(8))

web_pid, os.process_cpu_count = os.getpid(), lambda: 2
simulation_pool._MAP_RESULT_TIMEOUT_SECONDS = 60
simulation_pool.IDLE_SECONDS = 0.2
with run_in_processes({"simulations": simulation_pool.create_pool().run_supervisor}, socket.socket()):
    pid, server_pid = simulate(get_process_ids)
    print(os.getpid() not in (pid, server_pid), simulate(raise_error))
    while is_running(server_pid):
        time.sleep(0.05)
    print(simulate(hang_forever, timeout=1))
    while Path("pid").exists() and is_running(Path("pid").read_text()):
        time.sleep(0.05)
    print(simulate(get_process_ids)[1] != server_pid)
    next(abandoned_results := map_items())
    print(b",".join(map_items()).count(b"web"))
    abandoned_results.close()
    print(b",".join(map_items()).decode())
"""


def test_pool_ends_failed_hung_and_idle_processes(tmp_path):
    environment = {"PYTHONPATH": str(ROOT), "KUEUEUI_DATA_DIR": str(tmp_path), "KUEUEUI_SECRET_KEY": "x" * 50}
    result = subprocess.run(
        [sys.executable, "-c", POOL_SCRIPT], env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    *simulation_results, concurrent_web_count, mapped_items = result.stdout.split()
    assert simulation_results == ["True", "RuntimeError", "SimulationRefused", "True"], result.stderr
    assert (concurrent_web_count, mapped_items) == ("8", "0-web,1-pool,2-web,3-pool,4-web,5-web,6-web,7-web")
