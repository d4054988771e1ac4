"""A simulator that writes the pod statuses of every node's kubelet. No container runs."""

import json
import threading
from contextlib import suppress
from datetime import UTC, datetime

import requests

from tests.harness.cluster import ApiError, Cluster

RUN_SECONDS_ANNOTATION = "example.com/run-seconds"
MISSING_IMAGE_TAG = ":missing"


class KubeletSimulator:
    """Starts bound pods, and confirms the deletion of terminating ones.

    A pod runs until it is deleted, or succeeds after its RUN_SECONDS_ANNOTATION. A container whose image ends with
    MISSING_IMAGE_TAG stays in ImagePullBackOff.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch_pods, name="kubelets", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch_pods(self) -> None:
        # Each watch begins with all existing pods, so a reconnection also retries the updates that failed.
        query = {"watch": "true", "resourceVersion": "0", "fieldSelector": "spec.nodeName!=", "timeoutSeconds": 10}
        url = f"{self._cluster.url}/api/v1/pods"
        with self._cluster.create_session() as session:
            while not self._stopped.wait(0.1):
                with suppress(requests.RequestException), session.get(url, params=query, stream=True) as response:
                    response.raise_for_status()
                    for line in response.iter_lines(chunk_size=None):
                        if (event := json.loads(line))["type"] in ("ADDED", "MODIFIED"):
                            with suppress(ApiError):
                                self._sync_pod(event["object"])

    def _sync_pod(self, pod: dict) -> None:
        metadata, status = pod["metadata"], pod["status"]
        is_terminal = status["phase"] in ("Succeeded", "Failed")
        if "deletionTimestamp" in metadata and not is_terminal:
            self._terminate_pod(pod, exit_code=143)
        elif metadata.get("deletionGracePeriodSeconds"):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self._cluster.request("DELETE", self._cluster.get_object_path(pod), json=options)
        elif not is_terminal and "startTime" not in status:
            self._start_pod(pod)

    def _start_pod(self, pod: dict) -> None:
        now, containers = _format_now(), pod["spec"]["containers"]
        states = [
            {"waiting": {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{container["image"]}"'}}
            if container["image"].endswith(MISSING_IMAGE_TAG)
            else {"running": {"startedAt": now}}
            for container in containers
        ]
        is_running = all("running" in state for state in states)
        self._write_status(pod, "Running" if is_running else "Pending", states)
        if is_running and (run_seconds := pod["metadata"].get("annotations", {}).get(RUN_SECONDS_ANNOTATION)):
            threading.Thread(target=self._complete_pod, args=(pod, float(run_seconds)), daemon=True).start()

    def _complete_pod(self, pod: dict, delay_seconds: float) -> None:
        if not self._stopped.wait(delay_seconds):
            with suppress(ApiError, requests.RequestException):
                current = self._cluster.get(pod)
                if current["metadata"]["uid"] == pod["metadata"]["uid"] and current["status"]["phase"] == "Running":
                    self._terminate_pod(current, exit_code=0)

    def _terminate_pod(self, pod: dict, exit_code: int) -> None:
        state = {"terminated": {"exitCode": exit_code, "finishedAt": _format_now()}}
        self._write_status(pod, "Failed" if exit_code else "Succeeded", [state] * len(pod["spec"]["containers"]))

    def _write_status(self, pod: dict, phase: str, states: list[dict]) -> None:
        """Set the phase, the Ready condition and the containers' `states`, unless the pod has been replaced."""
        ready = {"type": "Ready", "status": str(phase == "Running"), "lastTransitionTime": _format_now()}
        status = {
            "phase": phase,
            "startTime": pod["status"].get("startTime", _format_now()),
            "conditions": [*(item for item in pod["status"].get("conditions", ()) if item["type"] != "Ready"), ready],
            "containerStatuses": [
                {"name": container["name"], "image": container["image"], "ready": "running" in state, "state": state}
                for container, state in zip(pod["spec"]["containers"], states, strict=True)
            ],
        }
        self._cluster.patch(pod, {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}, "/status")


def _format_now() -> str:
    return f"{datetime.now(UTC):%FT%TZ}"
