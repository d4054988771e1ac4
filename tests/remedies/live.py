"""Diagnoses a cluster with a real Kueue, runs remedy commands in it, and compares its objects before and after."""

import os
import subprocess
from pathlib import Path

from kueueui.cli.cluster_reader import open_snapshot_reader, read_namespaces
from kueueui.cluster.client import get_shared_client
from kueueui.cluster.users import ImpersonationOptions
from kueueui.diagnosis.engine import diagnose_snapshot
from tests.harness import find_program, wait_until
from tests.harness.crds import get_kueue_api_version

_KUEUE_KINDS = (
    *("AdmissionCheck", "ClusterQueue", "Cohort", "LocalQueue", "ResourceFlavor"),
    *("Topology", "Workload", "WorkloadPriorityClass"),
)
_OTHER_KINDS = {
    "v1": ("ConfigMap", "LimitRange", "Namespace", "Node", "Pod", "ResourceQuota"),
    "apps/v1": ("Deployment",),
    "batch/v1": ("CronJob", "Job"),
    "jobset.x-k8s.io/v1alpha2": ("JobSet",),
    "scheduling.k8s.io/v1": ("PriorityClass",),
}


class LiveCluster:
    def __init__(self, cluster):
        self.cluster = cluster
        self._kubeconfig = str(cluster.write_kubeconfig())

    def diagnose_namespace(self, namespace):
        """Return an Engine with the jobs of `namespace`, read as the CLI reads them."""
        with open_snapshot_reader(get_shared_client(self._kubeconfig, "", ImpersonationOptions())) as reader:
            read_namespaces(reader, [namespace])
            return diagnose_snapshot(reader.build_snapshot())

    def list_verdicts(self, namespace):
        verdicts = self.diagnose_namespace(namespace).iter_verdicts()
        return [verdict for verdict in verdicts if verdict.namespace == namespace]

    def wait_for_verdict(self, namespace, name_prefix, state, *codes):
        """Wait until a job whose name starts with `name_prefix` has `state` and exactly the cause `codes`."""

        def find_verdict():
            verdicts = {
                (verdict.state, *(cause.code for cause in verdict.causes)): verdict
                for verdict in self.list_verdicts(namespace)
                if verdict.name.startswith(name_prefix)
            }
            assert (state, *codes) in verdicts, [verdict.summary for verdict in verdicts.values()]
            return verdicts[state, *codes]

        return wait_until(find_verdict, 60, interval=0.5)

    def run_command(self, command, expected_error=None):
        """Run `command` in a POSIX shell as an admin. An editor that it opens exits without a change."""
        environment = {
            "PATH": os.pathsep.join([str(Path(find_program("kubectl")).parent), os.defpath]),
            "HOME": str(self.cluster.directory),
            "KUBECONFIG": self._kubeconfig,
            "KUBE_EDITOR": "true",
        }
        run = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, text=True, timeout=120)
        assert expected_error in run.stderr if expected_error else run.returncode == 0, f"{command}\n{run.stderr}"

    def read_objects(self):
        """Return every object that a remedy could change, by (kind, namespace, name)."""
        types = [(get_kueue_api_version(self.cluster.release, kind), kind) for kind in _KUEUE_KINDS]
        types += [(api_version, kind) for api_version, kinds in _OTHER_KINDS.items() for kind in kinds]
        return {
            (kind, item["metadata"].get("namespace"), item["metadata"]["name"]): item
            for api_version, kind in types
            for item in self.cluster.list_objects(api_version, kind)
        }


def list_changed_objects(before, after):
    """Return the keys of the objects that were created, deleted or edited. Starting a job is not an edit."""

    def get_desired_state(item):
        metadata = item["metadata"]
        identity = [metadata.get(field) for field in ("uid", "labels", "annotations", "deletionTimestamp")]
        return identity, {field: value for field, value in item.items() if field not in ("metadata", "status")}

    def has_changed(key):
        old, new = before.get(key), after.get(key)
        if old is None:
            return key[0] not in ("Pod", "Workload")
        if new is None:
            return True
        return not (_is_held(old) and not _is_held(new)) and get_desired_state(old) != get_desired_state(new)

    return sorted(filter(has_changed, before.keys() | after.keys()), key=str)


def _is_held(item):
    spec = item.get("spec", {})
    return bool(spec.get("suspend") or spec.get("schedulingGates"))


def count_requested_pods(objects):
    """Return the number of pods that each Job must complete, and that each Deployment must run."""
    return {
        key: item["spec"].get("replicas") or item["spec"].get("completions") or item["spec"].get("parallelism", 0)
        for key, item in objects.items()
        if key[0] in ("Job", "Deployment")
    }
