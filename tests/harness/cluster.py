"""A cluster with Kueue's CRDs, and an admin client for it.

Objects are plain dictionaries. Methods that identify an object need only its apiVersion, kind, name and namespace.
"""

import secrets
import subprocess
import threading
from pathlib import Path
from typing import Self

import requests
import yaml

from tests.harness.control_plane import USERS, ControlPlane
from tests.harness.crds import build_job_crds, get_kueue_api_version, get_kueue_crds
from tests.harness.environment import NEW_RELEASE, ROOT
from tests.harness.loading import get_recording_path, load_objects, read_items
from tests.harness.processes import find_program, wait_until

RBAC = "rbac.authorization.k8s.io"


class ApiError(Exception):
    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"{response.request.method} {response.request.path_url}: {response.text[:1000]}")
        self.status = response.status_code


def make_unique_name(prefix: str) -> str:
    """Return a name that no other test uses in a shared cluster."""
    return f"{prefix}-{secrets.token_hex(4)}"


def build_rbac_rule(verbs: str, resources: str, group: str = "") -> dict:
    """Build an RBAC rule from space-separated `verbs` and `resources`."""
    return {"verbs": verbs.split(), "resources": resources.split(), "apiGroups": [group]}


def read_shipped_roles(name: str) -> list[dict]:
    return list(yaml.safe_load_all((ROOT / f"deploy/chart/roles/{name}.yaml").read_text()))


class Cluster(ControlPlane):
    def __init__(self, directory: Path, release: str | None = NEW_RELEASE, flags=()) -> None:
        """`release` None is a cluster without Kueue. `flags` go to kube-apiserver."""
        super().__init__(directory, flags)
        self.release = release
        self._per_thread = threading.local()
        self._plurals: dict[tuple[str, str], str] = {}

    def __enter__(self) -> Self:
        try:
            self.start()
            self._install_release()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_) -> None:
        self.stop()

    def _install_release(self) -> None:
        if self.release:
            self.install_crds(*get_kueue_crds(self.release), *build_job_crds())

    def request(self, method: str, path: str, **options) -> dict:
        if not hasattr(self._per_thread, "session"):
            self._per_thread.session = self.create_session()
        response = self._per_thread.session.request(method, self.url + path, timeout=120, **options)
        if not response.ok:
            raise ApiError(response)
        return response.json()

    def build_kubectl_command(self, user: str = "admin") -> list[str]:
        return [
            find_program("kubectl"),
            f"--kubeconfig={self.write_kubeconfig(user)}",
            f"--cache-dir={self.directory}/kubectl",
        ]

    def run_kubectl(self, *arguments, user: str = "admin", **options) -> subprocess.CompletedProcess:
        return subprocess.run(
            [*self.build_kubectl_command(user), *arguments], capture_output=True, text=True, **options
        )

    def get_collection_path(self, api_version: str, kind: str, namespace: str | None = None) -> str:
        root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
        if (api_version, kind) not in self._plurals:
            for resource in self.request("GET", root)["resources"]:
                if "/" not in resource["name"]:
                    self._plurals[api_version, resource["kind"]] = resource["name"]
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{self._plurals[api_version, kind]}"

    def get_object_path(self, item: dict) -> str:
        return f"{self._get_parent_path(item)}/{item['metadata']['name']}"

    def _get_parent_path(self, item: dict) -> str:
        return self.get_collection_path(item["apiVersion"], item["kind"], item["metadata"].get("namespace"))

    def build_kueue_object(self, kind: str, name: str, namespace: str | None = None, **fields) -> dict:
        """Build, without creating it, an object of a Kueue kind in this release's API version."""
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        return {"apiVersion": get_kueue_api_version(self.release, kind), "kind": kind, "metadata": metadata, **fields}

    def create(self, item: dict) -> dict:
        """Create `item`, including its status."""
        created = self.request("POST", self._get_parent_path(item), json=item)
        if item.get("status") and created.get("status") != item["status"]:
            return self.set_status(created, item["status"])
        return created

    def get(self, item: dict) -> dict:
        return self.request("GET", self.get_object_path(item))

    def exists(self, item: dict) -> bool:
        try:
            return bool(self.get(item))
        except ApiError as error:
            if error.status != 404:
                raise
            return False

    def list_objects(self, api_version: str, kind: str, namespace: str | None = None, **query) -> list[dict]:
        response = self.request("GET", self.get_collection_path(api_version, kind, namespace), params=query)
        return [{"apiVersion": api_version, "kind": kind} | item for item in response["items"]]

    def patch(self, item: dict, patch: dict, subresource: str = "") -> dict:
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", self.get_object_path(item) + subresource, json=patch, headers=headers)

    def set_status(self, item: dict, status: dict) -> dict:
        return self.patch(item, {"status": status}, "/status")

    def delete(self, item: dict) -> None:
        """Delete `item` immediately by removing its finalizers. Dependents and a namespace's contents remain."""
        self.request(
            "DELETE", self.get_object_path(item), params={"propagationPolicy": "Background", "gracePeriodSeconds": 0}
        )
        if item["kind"] == "Namespace":
            self.request(
                "PUT", f"{self.get_object_path(item)}/finalize", json=self.get(item) | {"spec": {"finalizers": []}}
            )
        elif item["kind"] == "CustomResourceDefinition":
            wait_until(lambda: not self.exists(item))
        elif self.exists(item):
            self.patch(item, {"metadata": {"finalizers": None}})

    def create_namespace(self, name: str = "", **labels: str) -> str:
        """Create a namespace, with a unique name unless `name` is set."""
        metadata = {"name": name or make_unique_name("team"), "labels": labels}
        return self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})["metadata"]["name"]

    def install_crds(self, *crds: dict) -> None:
        """Create the definitions and wait until their resources are served."""
        for definition in crds:
            self.create(definition)
        for spec in (definition["spec"] for definition in crds):
            version = next(version["name"] for version in spec["versions"] if version["storage"])
            served = f"{spec['group']}/{version}", spec["names"]["kind"]
            wait_until(lambda served=served: self.list_objects(*served) is not None, 60, (ApiError, KeyError))

    def load_recording(self, name: str, file: str = "cluster.json.gz") -> None:
        """Create the objects of a recording in tests/recordings."""
        load_objects(self, read_items(get_recording_path(name, file)))

    def create_user(self) -> str:
        """Create a ServiceAccount with no permissions, and return a user name that is accepted like those in USERS."""
        metadata = {"name": make_unique_name("user"), "namespace": "default"}
        account = self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
        token_request = self.request(
            "POST", f"{self.get_object_path(account)}/token", json={"spec": {"expirationSeconds": 86400}}
        )
        name = f"system:serviceaccount:default:{metadata['name']}"
        self.tokens[name] = token_request["status"]["token"]
        return name

    def bind_role(self, subject: str, role: str, namespace: str | None = None) -> dict:
        """Bind a ClusterRole to a user or group, and wait until the authorizer sees it. Return the binding."""
        kind = "Group" if subject in USERS.values() else "User"
        binding = self.create(
            {
                "apiVersion": f"{RBAC}/v1",
                "kind": "RoleBinding" if namespace else "ClusterRoleBinding",
                "metadata": {"name": make_unique_name(role), "namespace": namespace},
                "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
                "subjects": [{"apiGroup": RBAC, "kind": kind, "name": subject}],
            }
        )
        first_rule = self.request("GET", f"/apis/{RBAC}/v1/clusterroles/{role}")["rules"][0]
        resource, _, subresource = first_rule["resources"][0].partition("/")
        attributes = {"verb": first_rule["verbs"][0], "group": first_rule["apiGroups"][0], "namespace": namespace}
        attributes |= {
            "resource": resource,
            "subresource": subresource,
            "name": first_rule.get("resourceNames", [""])[0],
        }
        review = {"spec": {"user": subject, "groups": [subject], "resourceAttributes": attributes}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_until(lambda: self.request("POST", reviews, json=review)["status"]["allowed"])
        return binding

    def grant_rules(self, subject: str, *rules: dict, namespace: str | None = None) -> dict:
        """Like `bind_role`, with a new ClusterRole that has `rules`."""
        name = make_unique_name("role")
        self.create({"apiVersion": f"{RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules})
        return self.bind_role(subject, name, namespace)

    def bind_shipped_roles(self, subject: str, *names: str) -> list[dict]:
        """Bind the Helm chart's roles to `subject`: "read", "events" or "actions"."""
        bindings = []
        for role in (role for name in names for role in read_shipped_roles(name)):
            namespace = role["metadata"].get("namespace")
            if namespace and not self.exists(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
            ):
                self.create_namespace(namespace)
            bindings.append(self.grant_rules(subject, *role["rules"], namespace=namespace))
        return bindings
