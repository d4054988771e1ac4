"""The guarantees of the real-Kueue fixture."""

import os
import subprocess
import sys

from tests.harness import ROOT, wait_until
from tests.harness.kubelets import RUN_SECONDS_ANNOTATION


def test_jobs_queue_run_and_finish(kueue_cluster):
    namespace = kueue_cluster.create_namespace()
    kueue_cluster.create_queue(namespace, cpu=1)
    holder = kueue_cluster.create_job(namespace, "holder")
    wait_until(lambda: kueue_cluster.get(holder)["status"].get("ready") == 1, 60)
    template = {
        "metadata": {"annotations": {RUN_SECONDS_ANNOTATION: "0.1"}},
        "spec": holder["spec"]["template"]["spec"],
    }
    follower = kueue_cluster.create_job(namespace, "follower", template=template)
    kueue_cluster.wait_for_workload(follower, QuotaReserved=False)

    kueue_cluster.patch(kueue_cluster.wait_for_workload(holder), {"spec": {"active": False}})

    kueue_cluster.wait_for_workload(follower, Finished=True)
    assert kueue_cluster.get(follower)["status"]["succeeded"] == 1
    wait_until(lambda: len(kueue_cluster.list_objects("v1", "Pod", namespace)) == 1)


def test_kueue_tests_are_deselected_without_controller(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_real(kueue_cluster): pass\ndef test_other(): pass")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-p", "no:cacheprovider", "-c", os.devnull]
    environment = os.environ | {"KUEUE_BIN": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run([*command, tmp_path], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "1 passed, 1 deselected" in run.stdout
