"""Test helpers for actions: per-test queues and namespaces in a shared API server, and REST clients.

The mirror is updated only by `sync_mirror`, so a test controls which changes the dashboard has observed.
"""

import json
import time

import time_machine

from kueueui.accounts import namespace_access
from kueueui.actions import dispatcher
from kueueui.actions.models import AuditEntry
from kueueui.cluster import kinds
from kueueui.cluster.normalize import normalize_object
from kueueui.mirror import store
from kueueui.records.snapshot import Changes
from kueueui.verdicts.store.writer import VerdictWriter
from tests import builders
from tests.accounts.clients import create_bearer_client
from tests.harness import OLD_RELEASE, build_rbac_rule, make_unique_name

KUEUE_GROUP = "kueue.x-k8s.io"
CANARY = "canary-do-not-store"
LIST_WORKLOADS = build_rbac_rule("list", "workloads", KUEUE_GROUP)
PATCH_JOBS = build_rbac_rule("patch", "jobs", "batch")
PATCH_WORKLOADS = build_rbac_rule("patch", "workloads", KUEUE_GROUP)
CREATE_PRIORITY_CLASSES = build_rbac_rule("create", "workloadpriorityclasses", KUEUE_GROUP)


def build_canary_pod_set(cpu=1, **spec):
    """Return a pod set with CANARY in an environment variable, which no response may contain."""
    pod_set = builders.build_pod_set(spec={"restartPolicy": "Never", **spec}, cpu=cpu)
    pod_set["template"]["spec"]["containers"][0]["env"] = [{"name": "SECRET", "value": CANARY}]
    return pod_set


def build_deactivation_conditions(reason):
    """Return the conditions that Kueue sets when it deactivates a Workload for `reason`."""
    message = "The workload is deactivated"
    return [
        builders.build_condition("QuotaReserved", False, "Pending", message),
        builders.build_condition("Evicted", True, f"DeactivatedDueTo{reason}", message),
        builders.build_condition("Requeued", False, f"DeactivatedDueTo{reason}", message),
    ]


class ActionEnvironment:
    """A ResourceFlavor and a ClusterQueue with one unique name, a namespace, and a cluster admin's client."""

    def __init__(self, cluster, requesters=None, cpu=2):
        self.requesters = requesters  # by run id, for the runs that are leased to a thread
        self.cluster, self.is_v1beta1 = cluster, cluster.release == OLD_RELEASE
        self._objects, self._uids, self._verdict_writer = {}, set(), VerdictWriter()
        self.cluster_queue_name = make_unique_name("pool")
        self.create_object(cluster.build_kueue_object("ResourceFlavor", self.cluster_queue_name))
        groups = [builders.build_resource_group(**{self.cluster_queue_name: {"cpu": cpu}})]
        self.cluster_queue = self.create_object(
            cluster.build_kueue_object(
                "ClusterQueue", self.cluster_queue_name, spec={"namespaceSelector": {}, "resourceGroups": groups}
            )
        )
        self.namespace = self.create_tenant()
        self.admin = ApiUser("admin", create_bearer_client(cluster.tokens["admin"]))

    def create_tenant(self):
        """Create a namespace with the LocalQueue "batch", and return its name."""
        namespace = self.create_object(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": make_unique_name("team")}}
        )
        name = namespace["metadata"]["name"]
        self.create_local_queue("batch", name)
        return name

    def create_object(self, manifest):
        for server_field in ("uid", "creationTimestamp"):
            manifest["metadata"].pop(server_field, None)
        return self.track_object(self.cluster.create(manifest))

    def track_object(self, manifest):
        """Include the object in later calls of `sync_mirror`."""
        self._objects[self.cluster.get_object_path(manifest)] = manifest
        return manifest

    def create_local_queue(self, name, namespace=None, **spec):
        spec = {"clusterQueue": self.cluster_queue_name, **spec}
        return self.create_object(
            self.cluster.build_kueue_object("LocalQueue", name, namespace or self.namespace, spec=spec)
        )

    def create_priority_class(self, value):
        name = make_unique_name("class")
        self.create_object(self.cluster.build_kueue_object("WorkloadPriorityClass", name, value=value))
        return name

    def create_job(self, name, priority_class="", namespace=None, pods=None, **options):
        labels = {builders.KUEUE_PREFIX + "priority-class": priority_class} if priority_class else {}
        namespace = namespace or self.namespace
        return self.create_object(
            builders.build_job(name, pods or build_canary_pod_set(), labels=labels, namespace=namespace, **options)
        )

    def create_workload(self, name, cpu=1, namespace=None, **options):
        version = self.cluster_queue["apiVersion"]
        namespace = namespace or self.namespace
        return self.create_object(
            builders.build_workload(name, build_canary_pod_set(cpu), namespace=namespace, version=version, **options)
        )

    def build_admitted_status(self):
        assignment = {
            "name": "main",
            "count": 1,
            "flavors": {"cpu": self.cluster_queue_name},
            "resourceUsage": {"cpu": "1"},
        }
        conditions = [builders.build_condition(type_, reason=type_) for type_ in ("QuotaReserved", "Admitted")]
        return {
            "admission": {"clusterQueue": self.cluster_queue_name, "podSetAssignments": [assignment]},
            "conditions": conditions,
        }

    @property
    def execution_time_field(self):
        return f"accumulatedPast{'Exexcution' if self.is_v1beta1 else 'Execution'}TimeSeconds"

    def sync_mirror(self):
        """Copy the tracked objects from the API server to the mirror, and update the verdicts."""
        manifests = [self.cluster.get(tracked) for tracked in self._objects.values() if self.cluster.exists(tracked)]
        records = [
            normalize_object(kinds.get_kind(manifest["kind"]), json.dumps(manifest).encode(), manifest["apiVersion"])
            for manifest in manifests
        ]
        uids = {record.uid for record in records}
        removed = self._uids - uids
        self._uids = uids
        with store.open_batch() as batch:
            batch.upsert_records(records)
            batch.delete_records(removed)
        self._verdict_writer.apply(Changes(time.time(), changed=records, removed=list(removed)))

    def create_user(self, *rules, cluster_rules=()):
        """Create a user with the RBAC `rules` in `self.namespace`, and `cluster_rules` cluster-wide."""
        username = self.cluster.create_user()
        user = ApiUser(username, create_bearer_client(self.cluster.tokens[username]))
        user.bindings = [self.cluster.grant_rules(username, rule, namespace=self.namespace) for rule in rules]
        user.bindings += [self.cluster.grant_rules(username, rule) for rule in cluster_rules]
        namespace_access.clear_caches()
        return user

    def dispatch_entries(self, elapsed_seconds=dispatcher.LEASE_SECONDS):
        """Make one attempt on each entry that is due after `elapsed_seconds`, as the run's thread would."""
        with time_machine.travel(time.time() + elapsed_seconds):
            for entry in AuditEntry.objects.filter(due_at__lte=time.time()).order_by("id"):
                dispatcher.dispatch_entry(entry, self.requesters[entry.run_id])

    def get_resource_version(self, manifest):
        return self.cluster.get(manifest)["metadata"]["resourceVersion"]


class ApiUser:
    """An authenticated client of the REST endpoints for actions."""

    def __init__(self, name, client):
        self.name, self.client = name, client

    def submit_action(self, action, expected_status=200, **body):
        response = self.client.post(f"/api/v1/actions/{action}", body, content_type="application/json")
        assert response.status_code == expected_status, response.content
        assert CANARY not in response.text
        return response.json() if expected_status == 200 else response.json()["error"]

    def preview_action(self, action, expected_status=200, **body):
        return self.submit_action(action, expected_status, dry_run=True, **body)

    def cancel_run(self, run):
        return self.client.post(f"/api/v1/actions/runs/{run['id']}/cancel")

    def get_outcome(self, run):
        return self.client.get(f"/api/v1/actions/runs/{run['id']}").json()

    def list_audit_entries(self, **filters):
        """Return the audit entries that are visible to the user, oldest first."""
        return self.client.get("/api/v1/audit", filters).json()["results"][::-1]
