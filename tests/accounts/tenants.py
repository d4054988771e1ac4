"""Two tenants that compete for the same ClusterQueues.

Every name of a tenant contains its prefix, so a search for OTHER_PREFIX in a response detects a cross-tenant leak.
"""

from datetime import UTC, datetime, timedelta

from kueueui.records.base import PRIORITY_LABEL, QUEUE_LABEL

OWN_PREFIX, OTHER_PREFIX = "qqown", "zzother"
CLUSTER_QUEUE, STRICT_CLUSTER_QUEUE = "pool", "strict-pool"


def format_time_ago(minutes):
    return f"{datetime.now(UTC) - timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}"


def build_condition(type_, status=True, reason="", message=""):
    fields = {"type": type_, "status": str(status), "reason": reason or type_, "message": message}
    return fields | {"lastTransitionTime": format_time_ago(5)}


class Tenant:
    def __init__(self, cluster, prefix):
        self.cluster, self.prefix, self.namespace = cluster, prefix, cluster.create_namespace(f"{prefix}-space")
        for name, cluster_queue in [
            ("queue", CLUSTER_QUEUE),
            ("strict", STRICT_CLUSTER_QUEUE),
            ("dangling", f"{prefix}-no-pool"),
        ]:
            cluster.create(
                cluster.build_kueue_object(
                    "LocalQueue", f"{prefix}-{name}", self.namespace, spec={"clusterQueue": cluster_queue}
                )
            )

    def build_pod_template(self, cpu):
        container = {"name": f"{self.prefix}-main", "image": self.prefix, "resources": {"requests": {"cpu": str(cpu)}}}
        return {"spec": {"restartPolicy": "Never", "containers": [container]}}

    def build_metadata(self, name, **extra_fields):
        return {"name": f"{self.prefix}-{name}", "namespace": self.namespace, **extra_fields}

    def create_job(self, name, cpu=1, queue="queue", suspend=True, priority_class=""):
        labels = {QUEUE_LABEL: f"{self.prefix}-{queue}", "team": self.prefix, "sweep": "tuning"}
        labels |= {PRIORITY_LABEL: priority_class} if priority_class else {}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": self.build_metadata(name, labels=labels)}
        return self.cluster.create(job | {"spec": {"suspend": suspend, "template": self.build_pod_template(cpu)}})

    def create_workload(self, name, cpu=1, queue="queue", conditions=(), admitted=False, owned=True, **spec):
        """Create and return a Workload. If `owned`, also create the Job that owns it."""
        workload = self.cluster.build_kueue_object("Workload", f"{self.prefix}-{name}-workload", self.namespace)
        if owned:
            workload["metadata"]["ownerReferences"] = [
                build_owner_reference(self.create_job(name, cpu, queue, suspend=not admitted))
            ]
        pod_set = {"name": "main", "count": 1, "template": self.build_pod_template(cpu)}
        workload["spec"] = {"queueName": f"{self.prefix}-{queue}", "podSets": [pod_set], "priority": 0} | spec
        workload["status"] = {"conditions": list(conditions)} if conditions else {}
        if admitted:
            usage = {"name": "main", "count": 1, "flavors": {"cpu": "plain"}, "resourceUsage": {"cpu": str(cpu)}}
            workload["status"] = {
                "admission": {"clusterQueue": CLUSTER_QUEUE, "podSetAssignments": [usage]},
                "conditions": [*map(build_condition, ("QuotaReserved", "Admitted", "PodsReady")), *conditions],
            }
        return self.cluster.create(workload)

    def create_event(self, involved_object, reason, message):
        involved = {key: value for key, value in build_owner_reference(involved_object).items() if key != "controller"}
        event = {"apiVersion": "v1", "kind": "Event", "metadata": self.build_metadata(reason.lower()), "type": "Normal"}
        event |= {"involvedObject": involved | {"namespace": self.namespace}, "reason": reason, "message": message}
        self.cluster.create(event | {"firstTimestamp": format_time_ago(5), "lastTimestamp": format_time_ago(5)})

    def create_common_jobs(self):
        self.create_workload("done", admitted=True, conditions=[build_condition("Finished", reason="Succeeded")])
        self.create_workload("waiting", 2)
        self.create_workload("inactive", active=False)
        self.create_job("classless", priority_class=f"{self.prefix}-class")
        self.create_job("common", priority_class="shared-class")
        job_template = {
            "metadata": {"labels": {QUEUE_LABEL: f"{self.prefix}-no-queue"}},
            "spec": {"template": self.build_pod_template(1)},
        }
        cron_job = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": self.build_metadata("nightly")}
        self.cluster.create(cron_job | {"spec": {"schedule": "0 0 * * *", "jobTemplate": job_template}})


def build_owner_reference(manifest):
    identity = {key: manifest["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": manifest["apiVersion"], "kind": manifest["kind"], "controller": True, **identity}


def create_competing_tenants(cluster):
    """Create the shared queues and return (own tenant, other tenant).

    The other tenant holds most of the quota and the head of the StrictFIFO queue. Each tenant preempts the other.
    """
    cluster.create(cluster.build_kueue_object("ResourceFlavor", "plain", spec={}))
    cluster.create(cluster.build_kueue_object("WorkloadPriorityClass", "high", value=100))
    flavor = {"name": "plain", "resources": [{"name": "cpu", "nominalQuota": "4"}]}
    common_spec = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": ["cpu"], "flavors": [flavor]}]}
    common_spec |= {"cohortName": "everyone", "preemption": {"withinClusterQueue": "LowerPriority"}}
    for name, strategy in [(CLUSTER_QUEUE, "BestEffortFIFO"), (STRICT_CLUSTER_QUEUE, "StrictFIFO")]:
        cluster.create(
            cluster.build_kueue_object("ClusterQueue", name, spec=common_spec | {"queueingStrategy": strategy})
        )

    other_tenant, own_tenant = Tenant(cluster, OTHER_PREFIX), Tenant(cluster, OWN_PREFIX)
    other_holder, own_holder = (
        other_tenant.create_workload("holder", 5, admitted=True),
        own_tenant.create_workload("holder", admitted=True),
    )
    other_tenant.create_workload("orphan", admitted=True, owned=False)
    other_tenant.create_workload("head", 100, "strict", priority=10)
    own_tenant.create_workload("follower", queue="strict")

    def build_preemption_conditions(workload):
        uids = f"UID: {workload['metadata']['uid']}, JobUID: {workload['metadata']['ownerReferences'][0]['uid']}"
        message = f"Preempted to accommodate a workload ({uids}) due to prioritization in the ClusterQueue"
        return [
            build_condition("Evicted", True, "Preempted", message),
            build_condition("Preempted", True, "InClusterQueue", message),
        ]

    own_tenant.create_workload("preempted", 2, conditions=build_preemption_conditions(other_holder))
    preemptor = own_tenant.create_workload("preemptor", 2, priority=5)
    victim = other_tenant.create_workload("victim", admitted=True, conditions=build_preemption_conditions(preemptor))[
        "metadata"
    ]
    victim_name = f"{victim['namespace']}/{victim['name']}"
    message = f"Preempted workload {victim_name} (UID: {victim['uid']}) in ClusterQueue {CLUSTER_QUEUE}"
    own_tenant.create_event(own_holder, "PreemptedWorkload", message)
    other_tenant.create_event(other_holder, "Started", f"{OTHER_PREFIX} has started")
    for tenant in (other_tenant, own_tenant):
        tenant.create_common_jobs()
    return own_tenant, other_tenant
