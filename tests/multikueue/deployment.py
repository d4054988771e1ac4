"""A real manager with the incremental dispatcher, and two real workers. Each runs the JobSet operator."""

import base64
import gzip
import json
import os
import subprocess
from pathlib import Path

import yaml

from kueueui.records.multikueue import INCREMENTAL_DISPATCHER, MULTIKUEUE_CONTROLLER
from tests.builders import build_pod_set, build_resource_group
from tests.harness import find_program, get_recording_path, run_kueueui, wait_until
from tests.harness.operators import OperatorCluster

WORKER_SETS = {
    "both": ["east", "west"],
    "east": ["east"],
    "west": ["west"],
    "long": ["undefined-a", "undefined-b", "east", "west"],  # the first round nominates three
}
# The default of the harness would take 150 s to expire, and 120 s to take over.
_SHORT_LEASE = {"leaderElection": {"leaderElect": True, "leaseDuration": "45s", "renewDeadline": "40s"}}


def build_kubeconfig(**clusters):
    """Return a kubeconfig with a context for each keyword, of which the first is current. It refers to no file."""
    config = {"apiVersion": "v1", "kind": "Config", "current-context": next(iter(clusters))}
    for name, cluster in clusters.items():
        certificate = base64.b64encode(cluster.certificate.read_bytes()).decode()
        entries = {
            "cluster": {"server": cluster.url, "certificate-authority-data": certificate},
            "user": {"token": cluster.tokens["admin"]},
            "context": {"cluster": name, "user": name},
        }
        for key, entry in entries.items():
            config.setdefault(f"{key}s", []).append({"name": name, key: entry})
    return json.dumps(config)


class Deployment:
    def __init__(self, exit_stack, directory):
        def start_cluster(name, config):
            config = {"integrations": {"frameworks": ["batch/job", "jobset.x-k8s.io/jobset"]}} | config
            return exit_stack.enter_context(OperatorCluster(directory / name, config, "jobset"))

        settings = {"dispatcherName": INCREMENTAL_DISPATCHER, "workerLostTimeout": "20s"}
        self.manager = start_cluster("manager", {"multiKueue": settings})
        self.workers = {"east": start_cluster("east", _SHORT_LEASE), "west": start_cluster("west", {})}
        self.directory, self.kubeconfig, self.dashboard = directory, directory / "kubeconfig", None
        self.kubeconfig.write_text(build_kubeconfig(manager=self.manager, **self.workers))
        for cluster in (self.manager, *self.workers.values()):
            cluster.create(cluster.build_kueue_object("ResourceFlavor", "standard"))
            cluster.create_node()
        for name in self.workers:
            source = {"kubeConfig": {"location": name, "locationType": "Secret"}}
            self._create_on_manager("MultiKueueCluster", name, clusterSource=source)
        for name, clusters in WORKER_SETS.items():
            self._create_on_manager("MultiKueueConfig", name, clusters=clusters)
            parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": name}
            self._create_on_manager("AdmissionCheck", name, controllerName=MULTIKUEUE_CONTROLLER, parameters=parameters)

    def _create_on_manager(self, kind, name, **spec):
        self.manager.create(self.manager.build_kueue_object(kind, name, spec=spec))

    def create_secret(self, worker):
        metadata, data = {"name": worker, "namespace": "kueue-system"}, build_kubeconfig(worker=self.workers[worker])
        self.manager.create(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": data}}
        )

    def create_team(self, name, worker_set="both", manager=None, **worker_options):
        """Create a namespace, and a ClusterQueue of that name, on each cluster. The options go to `create_queues`."""
        checks = {"admissionChecks": [{"name": worker_set}]}
        create_queues(self.manager, name, admissionChecksStrategy=checks, **(manager or {}))
        for worker_name, worker in self.workers.items():
            create_queues(worker, name, **worker_options.get(worker_name, {}))

    def wait_for_queue(self, team, name="batch"):
        """Kueue's webhook sets a job's managedBy only if its cache has the job's queue."""
        queue = self.manager.build_kueue_object("LocalQueue", name, team)
        wait_until(lambda: self.manager.get(queue).get("status", {}).get("conditions"), 60)

    def submit_job(self, team, name="train", image="runner", queue="batch", labels=None, annotations=None, **pod_spec):
        template = build_pod_set(spec={"restartPolicy": "Never", **pod_spec}, cpu=2)["template"]
        template["spec"]["containers"][0]["image"] = image
        template["metadata"] = {"annotations": annotations or {}}
        return self.manager.create_job(team, name, queue, labels=labels, template=template)

    def delete_job(self, team, name="train"):
        """Delete a Job on the manager, and wait until neither it nor a copy remains."""
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": team}}
        self.manager.delete(job)
        wait_until(lambda: not (self.workers["east"].exists(job) or self.get_verdict(team, name)), 60, interval=0.5)

    def get_verdict(self, team, name="train"):
        verdicts = self.dashboard.get("/api/v1/jobs", params={"namespace": team}).json()["results"]
        return next((verdict for verdict in verdicts if verdict["name"] == name), None)

    def get_timeline(self, team):
        path = f"/api/v1/jobs/{team}/{self.get_verdict(team)['kind'].lower()}/train/timeline"
        return self.dashboard.get(path).json()["results"]

    def get_worker_status(self, name):
        return next(item for item in self.dashboard.get("/api/v1/clusters").json()["results"] if item["name"] == name)

    def wait_for_verdict(self, team, expected, timeout=45):
        def assert_verdict():
            verdict = self.get_verdict(team)
            assert summarize_verdict(verdict) == expected, verdict
            return True

        wait_until(assert_verdict, timeout, interval=1)

    def run_remedy(self, team, code, worker):
        cause = next(
            item for item in self.get_verdict(team)["causes"] if (item["code"], item["cluster"]) == (code, worker)
        )
        command = next(remedy["command"] for remedy in cause["remedies"] if remedy["command"])
        path = os.pathsep.join([str(Path(find_program("kubectl")).parent), os.environ["PATH"]])
        env = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.directory), "PATH": path}
        subprocess.run(["bash", "-c", command], env=env, check=True)

    def record_stage(self, stage, expected, workers):
        if not os.environ.get("RECORD_MULTIKUEUE"):
            return
        directory = get_recording_path("multikueue-incremental", stage)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "expected.yaml").write_text(
            yaml.safe_dump(json.loads(json.dumps(expected)), default_flow_style=None)
        )
        for name in ("manager", *workers):
            arguments = "snapshot", "--kubeconfig", self.kubeconfig, "--context", name
            snapshot = run_kueueui(*arguments, home=self.directory, check=True).stdout
            (directory / f"{name}.json.gz").write_bytes(gzip.compress(snapshot.encode(), mtime=0))


def create_queues(cluster, name, cpu=8, has_namespace=True, has_local_queue=True, **spec):
    spec |= {"namespaceSelector": {}, "resourceGroups": [build_resource_group(standard={"cpu": cpu})]}
    cluster.create(cluster.build_kueue_object("ClusterQueue", name, spec=spec))
    if has_namespace:
        cluster.create_namespace(name)
    if has_namespace and has_local_queue:
        cluster.create(cluster.build_kueue_object("LocalQueue", "batch", name, spec={"clusterQueue": name}))


def summarize_verdict(verdict):
    return verdict and (verdict["state"], [(cause["code"], cause["cluster"]) for cause in verdict["causes"]])
