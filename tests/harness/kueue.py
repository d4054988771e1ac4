"""A cluster in which a real Kueue admits jobs, and Kubernetes' controllers create and schedule their pods."""

import base64
import json
from contextlib import ExitStack
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import rsa

from tests.harness.cluster import ApiError, Cluster, make_unique_name
from tests.harness.control_plane import format_flags, write_certificate
from tests.harness.crds import KUEUE_GROUP, build_job_crds, get_kueue_api_version, get_minor_version
from tests.harness.environment import KUEUE_BIN, KUEUE_MANIFESTS, KUEUE_RELEASE
from tests.harness.kubelets import KubeletSimulator
from tests.harness.loading import load_objects, read_items
from tests.harness.processes import Process, find_free_port, find_program, wait_until

KUEUE_NAMESPACE = "kueue-system"
_CONFIG_FILE = "controller_manager_config.yaml"
_FRAMEWORKS = ["batch/job", "jobset.x-k8s.io/jobset", "kubeflow.org/pytorchjob", "pod", "deployment", "statefulset"]
# The node lifecycle controller is left out, since simulated nodes send no heartbeats.
_CONTROLLERS = (
    "cronjob,deployment,garbagecollector,job,namespace,replicaset,resource-claim-controller,resourcequota,"
    "statefulset,ttl-after-finished"
)
NON_SYSTEM_NAMESPACES = {
    "matchExpressions": [
        {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", KUEUE_NAMESPACE]}
    ]
}


class KueueCluster(Cluster):
    """Runs KUEUE_BIN. It has no nodes until `create_node` is called, and does not serve the visibility API."""

    def __init__(
        self, directory: Path, config: dict | None = None, feature_gates: dict | None = None, flags=(), objects=()
    ) -> None:
        """`config` replaces top-level fields of Kueue's Configuration. `flags` go to kube-apiserver.

        `objects` are created with their statuses before any controller starts, which then takes them over.
        """
        # Streaming lists need watch progress requests, which etcd 3.4 does not have.
        super().__init__(directory, KUEUE_RELEASE, ["--feature-gates=WatchList=false", *flags])
        self.api_version = get_kueue_api_version(self.release, "Workload")
        self.kueue: Process | None = None
        self._config = {
            "apiVersion": f"config.{self.api_version}",
            "kind": "Configuration",
            "clientConnection": {"qps": 200, "burst": 400},
            "integrations": {"frameworks": _FRAMEWORKS},
            # Kueue exits when it cannot renew its Lease, which the default deadline allows on a loaded machine.
            "leaderElection": {"leaderElect": True, "leaseDuration": "120s", "renewDeadline": "100s"},
        } | (config or {})
        self._feature_gates, self._initial_objects = feature_gates or {}, objects
        self._webhook_directory, self._webhook_port = directory / "webhook", find_free_port()
        self._controllers = ExitStack()

    def _install_release(self) -> None:
        self._webhook_directory.mkdir()
        self.create_namespace(KUEUE_NAMESPACE)
        self._create_webhook_secret()
        self.install_crds(*map(self._add_conversion_webhook, self._read_manifests("crds")), *self._list_job_crds())
        self._create_installation_objects()
        load_objects(self, self._initial_objects, preserve_queue_order=True)
        self._register_admission_webhooks()
        kubeconfig = self.write_kubeconfig()
        flags = {"kubeconfig": kubeconfig, "secure-port": 0, "leader-elect": "false"}
        flags |= {"kube-api-qps": 200, "kube-api-burst": 400}
        self._start_controller(find_program("kube-controller-manager"), flags | {"controllers": _CONTROLLERS})
        self._start_controller(find_program("kube-scheduler"), flags)
        # Before 0.19, the visibility server cannot be limited to loopback.
        gates = _format_gates(self._feature_gates | {"VisibilityOnDemand": False})
        self.kueue = self._start_controller(
            KUEUE_BIN, {"kubeconfig": kubeconfig, "config": self._write_config(), "feature-gates": gates}
        )
        kubelets = KubeletSimulator(self)
        kubelets.start()
        self._controllers.callback(kubelets.stop)
        self.wait_for_kueue()

    def stop(self, keep_data: bool = False) -> None:
        self._controllers.close()
        super().stop(keep_data)

    def wait_for_kueue(self) -> None:
        """Wait until Kueue's webhook answers and its controllers reconcile."""
        probe = self.build_kueue_object("ClusterQueue", make_unique_name("probe"), spec={})
        self.kueue.wait_until(lambda: self.create(probe), 240, (ApiError,))
        self.kueue.wait_until(lambda: self.get(probe).get("status", {}).get("conditions"), 240)
        self.request("DELETE", self.get_object_path(probe))
        self.kueue.wait_until(lambda: not self.exists(probe))

    def create_node(self, name: str = "", labels: dict | None = None, allocatable: dict | None = None) -> dict:
        """Create a Ready node. By default, it is large enough for the pods of any test."""
        name = name or make_unique_name("node")
        resources = {"pods": 1000} | (allocatable or {"cpu": 1000, "memory": "10Ti", "nvidia.com/gpu": 1000})
        resources = {resource: str(quantity) for resource, quantity in resources.items()}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})}
        status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
        return self.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})

    def create_queue(self, namespace: str, name: str = "batch", cpu: int = 8, **spec) -> dict:
        """Create the LocalQueue `name` with a new flavor and ClusterQueue. Return the ClusterQueue with `spec`."""
        unique_name = make_unique_name(name)
        self.create(self.build_kueue_object("ResourceFlavor", unique_name))
        flavor = {"name": unique_name, "resources": [{"name": "cpu", "nominalQuota": cpu}]}
        spec = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": ["cpu"], "flavors": [flavor]}]} | spec
        cluster_queue = self.create(self.build_kueue_object("ClusterQueue", unique_name, spec=spec))
        self.create(self.build_kueue_object("LocalQueue", name, namespace, spec={"clusterQueue": unique_name}))
        return cluster_queue

    def create_job(
        self, namespace: str, name: str, queue: str = "batch", cpu: int = 1, labels: dict | None = None, **spec
    ) -> dict:
        """Create a Job whose pods request `cpu` and run until they are deleted. `spec` overrides the Job's fields."""
        container = {"name": "main", "image": "runner", "resources": {"requests": {"cpu": str(cpu)}}}
        labels = {f"{KUEUE_GROUP}/queue-name": queue} | (labels or {})
        spec = {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}} | spec
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        return self.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})

    def wait_for_workload(self, owner: dict, timeout: float = 60, **conditions: bool) -> dict:
        """Wait until `owner` has a Workload with the given condition statuses, as in `Admitted=True`, and return it."""

        def find_workload():
            for workload in self.list_objects(self.api_version, "Workload", owner["metadata"]["namespace"]):
                owner_uids = [reference["uid"] for reference in workload["metadata"].get("ownerReferences", ())]
                statuses = {item["type"]: item["status"] for item in workload.get("status", {}).get("conditions", ())}
                if owner["metadata"]["uid"] in owner_uids and all(
                    statuses.get(condition) == str(expected) for condition, expected in conditions.items()
                ):
                    return workload
            return None

        return wait_until(find_workload, timeout, interval=0.2)

    def _list_job_crds(self) -> list[dict]:
        return build_job_crds()

    def _read_manifests(self, name: str) -> list[dict]:
        return read_items(KUEUE_MANIFESTS / self.release / f"{name}.json.gz")

    def _start_controller(self, program: str, flags: dict) -> Process:
        process = Process([program, *format_flags(flags)], self.directory / f"{Path(program).name}.log")
        self._controllers.callback(process.stop)
        return process

    def _create_webhook_secret(self) -> None:
        """Provide a certificate that Kueue's own rotator accepts, so that it keeps it and reads no fixed path."""
        certificate, key = self._webhook_directory / "tls.crt", self._webhook_directory / "tls.key"
        hostnames = ("kueue-ca", f"kueue-webhook-service.{KUEUE_NAMESPACE}.svc")
        write_certificate(certificate, key, hostnames, rsa.generate_private_key(65537, 2048))
        data = {f"{role}{path.suffix}": path.read_text() for role in ("ca", "tls") for path in (certificate, key)}
        metadata = {"name": "kueue-webhook-server-cert", "namespace": KUEUE_NAMESPACE}
        self.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})

    def _build_client_config(self, path: str, port: int = 0) -> dict:
        ca_bundle = base64.b64encode((self._webhook_directory / "tls.crt").read_bytes()).decode()
        return {"url": f"https://127.0.0.1:{port or self._webhook_port}{path}", "caBundle": ca_bundle}

    def _add_conversion_webhook(self, crd: dict) -> dict:
        converted_kinds = ("ClusterQueue", "Cohort", "LocalQueue", "MultiKueueCluster", "Workload")
        if self.api_version.endswith("v1beta2") and crd["spec"]["names"]["kind"] in converted_kinds:
            webhook = {"conversionReviewVersions": ["v1"], "clientConfig": self._build_client_config("/convert")}
            crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
        return crd

    def _register_admission_webhooks(self) -> None:
        for configuration in self._read_manifests("webhooks"):
            for webhook in configuration["webhooks"]:
                webhook["clientConfig"] = self._build_client_config(webhook["clientConfig"]["service"]["path"])
                webhook["timeoutSeconds"] = 30
                if all(KUEUE_GROUP not in rule["apiGroups"] for rule in webhook["rules"]):
                    webhook["namespaceSelector"] = NON_SYSTEM_NAMESPACES
            self.create(configuration)

    def _create_installation_objects(self) -> None:
        """Create the ConfigMap and the Deployment that describe the running Kueue. The Deployment runs nothing."""
        config_map = {"name": "kueue-manager-config", "namespace": KUEUE_NAMESPACE}
        data = {_CONFIG_FILE: json.dumps(self._config)}
        self.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": config_map, "data": data})
        labels = {"app.kubernetes.io/name": "kueue", "control-plane": "controller-manager"}
        container = {
            "name": "manager",
            "image": f"example.com/kueue:{self.release}",
            "args": [f"--config=/{_CONFIG_FILE}"]
            + ([f"--feature-gates={_format_gates(self._feature_gates)}"] if self._feature_gates else []),
            "volumeMounts": [{"name": "config", "mountPath": f"/{_CONFIG_FILE}", "subPath": _CONFIG_FILE}],
        }
        pod = {"containers": [container], "volumes": [{"name": "config", "configMap": {"name": config_map["name"]}}]}
        metadata = {"name": "kueue-controller-manager", "namespace": KUEUE_NAMESPACE, "labels": labels}
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        self.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})

    def _write_config(self) -> Path:
        """Write the published configuration, plus the settings that a process outside a pod needs."""
        config = self._config | {
            "leaderElection": self._config["leaderElection"] | {"resourceNamespace": KUEUE_NAMESPACE},
            "health": {"healthProbeBindAddress": f"127.0.0.1:{find_free_port()}"},
            "metrics": {"bindAddress": "0"},
            "webhook": {"host": "127.0.0.1", "port": self._webhook_port, "certDir": str(self._webhook_directory)},
            # The rotator of 0.10 ignores certDir. Later releases read /etc/kueue unless the rotator is enabled.
            "internalCertManagement": {"enable": get_minor_version(self.release) > 10},
        }
        path = self.directory / _CONFIG_FILE
        path.write_text(json.dumps(config))
        return path


def _format_gates(feature_gates: dict[str, bool]) -> str:
    return ",".join(f"{name}={str(enabled).lower()}" for name, enabled in feature_gates.items())
