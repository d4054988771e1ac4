"""A real Kueue with every job integration, the operators' own CRDs, and the operators whose binaries are present."""

import json
import os
from pathlib import Path

import requests

from kueueui.cluster.integrations.registry import INTEGRATIONS
from tests.harness.environment import KUEUE_OPERATORS
from tests.harness.kueue import KUEUE_NAMESPACE, NON_SYSTEM_NAMESPACES, KueueCluster
from tests.harness.loading import read_items
from tests.harness.processes import Process, find_free_port

# The operators that the harness can configure, in start order: Trainer creates JobSets.
_CONFIG_API_VERSIONS = {
    "jobset": "config.jobset.x-k8s.io/v1alpha1",
    "lws": "config.lws.x-k8s.io/v1alpha1",
    "trainer": "config.trainer.kubeflow.org/v1alpha1",
    "appwrapper": "",
}


class OperatorCluster(KueueCluster):
    def __init__(self, directory: Path, config: dict | None = None, name_pattern: str = "*") -> None:
        """`name_pattern` selects among the directories of KUEUE_OPERATORS."""
        frameworks = [integration.kind.framework for integration in INTEGRATIONS if integration.kind.framework]
        config = {"integrations": {"frameworks": frameworks}} | (config or {})
        super().__init__(directory, config, {"SparkApplicationIntegration": True})
        self._operator_directories = sorted(KUEUE_OPERATORS.glob(f"{name_pattern}/"))
        self.operators: dict[str, Process] = {}

    def _list_job_crds(self) -> list[dict]:
        paths = [directory / "manifests.json.gz" for directory in self._operator_directories]
        return [item for path in paths for item in read_items(path) if item["kind"] == "CustomResourceDefinition"]

    def _install_release(self) -> None:
        super()._install_release()
        for name in _CONFIG_API_VERSIONS:
            if KUEUE_OPERATORS / name in self._operator_directories and (KUEUE_OPERATORS / name / "manager").exists():
                self._start_operator(name)

    def _start_operator(self, name: str) -> None:
        directory, webhook_port, health_port = self.directory / name, find_free_port(), find_free_port()
        # controller-runtime reads its certificate from this path under TMPDIR, unless certDir is set.
        certificates = directory / "k8s-webhook-server" / "serving-certs"
        certificates.parent.mkdir(parents=True)
        certificates.symlink_to(self._webhook_directory)
        health_address = f"127.0.0.1:{health_port}"
        if name == "appwrapper":
            config_argument = self._create_app_wrapper_config(health_address)
        else:
            webhook = {"host": "127.0.0.1", "port": webhook_port}
            config = {
                "apiVersion": _CONFIG_API_VERSIONS[name],
                "kind": "Configuration",
                "health": {"healthProbeBindAddress": health_address},
                "metrics": {"bindAddress": "0"},
                "webhook": webhook | ({"certDir": str(certificates)} if name == "lws" else {}),
                "leaderElection": {"leaderElect": False},
                "certManagement" if name == "trainer" else "internalCertManagement": {"enable": False},
            }
            config_argument = directory / "config.json"
            config_argument.write_text(json.dumps(config))
        command = [KUEUE_OPERATORS / name / "manager", f"--kubeconfig={self.write_kubeconfig()}"]
        environment = os.environ | {"TMPDIR": str(directory), "NAMESPACE": KUEUE_NAMESPACE}
        process = Process([*command, f"--config={config_argument}"], self.directory / f"{name}.log", env=environment)
        self._controllers.callback(process.stop)
        self.operators[name] = process
        path = "healthz" if name == "appwrapper" else "readyz"  # its readiness probe would start its webhook server
        process.wait_until(lambda: requests.get(f"http://{health_address}/{path}", timeout=10).ok)
        for item in read_items(KUEUE_OPERATORS / name / "manifests.json.gz"):
            if item["kind"].endswith("WebhookConfiguration"):
                self._register_operator_webhooks(name, item, webhook_port)

    def _create_app_wrapper_config(self, health_address: str) -> str:
        """Its webhook server cannot be limited to loopback, so only its controller runs."""
        manager = {"metrics": {"bindAddress": "0"}, "health": {"bindAddress": health_address}}
        data = {"config.yaml": json.dumps({"webhooksEnabled": False, "controllerManager": manager})}
        metadata = {"name": "appwrapper-config", "namespace": KUEUE_NAMESPACE}
        self.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        return metadata["name"]

    def _register_operator_webhooks(self, name: str, configuration: dict, port: int) -> None:
        configuration["metadata"] = {"name": f"{name}-{configuration['metadata']['name']}"}
        for webhook in configuration["webhooks"]:
            client_config = self._build_client_config(webhook["clientConfig"]["service"]["path"], port)
            webhook |= {"clientConfig": client_config, "timeoutSeconds": 30, "namespaceSelector": NON_SYSTEM_NAMESPACES}
        self.create(configuration)
