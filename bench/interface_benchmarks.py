"""Times every page, endpoint and command in `routes.py`. A method `measure_NAME` implements `--rows NAME`."""

import copy
import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from bench import manifests, routes
from bench.commands import measure_answers, write_queue_totals
from bench.deployment import Deployment
from bench.generate import build_cluster_queue
from bench.measure import DashboardSession, KubectlBaseline, Measurement, format_value, measure_median
from bench.plan import Plan
from tests.harness import OPERATOR_TOKEN, Cluster, build_rbac_rule
from tests.harness.dashboard import SCRIPTS_DIRECTORY

_LIST_WORKLOADS_ARGUMENTS = "get workloads -A"


class InterfaceBenchmarks:
    def __init__(self, cluster: Cluster, plan: Plan, deployment: Deployment, kubectl: KubectlBaseline, options) -> None:
        self._cluster, self._plan, self._deployment = cluster, plan, deployment
        self._kubectl, self._options = kubectl, options
        self._session = DashboardSession(deployment.web.url)
        self._job = next(job for job in plan.jobs if job.state == "pending" and job.queue is plan.queues[0])

    @cached_property
    def _fields(self) -> dict[str, str]:
        job, last_jobs = self._job, {job.state: job for job in self._plan.jobs}
        return {
            "namespace": job.namespace,
            "name": job.name,
            "sweep": job.name.rpartition("-")[0],
            "queue": job.queue.name,
            "flavor": job.flavor,
            "deactivated_namespace": last_jobs["deactivated"].namespace,
            "deactivated_name": last_jobs["deactivated"].name,
            "stray_namespace": last_jobs["queue-missing"].namespace,
            "stray_name": last_jobs["queue-missing"].name,
        }

    def measure_pages(self) -> Iterator[Measurement]:
        limit, _ = self._kubectl.compute_goal(_LIST_WORKLOADS_ARGUMENTS, speedup=200)
        tenant = self._cluster.create_user()
        rule = build_rbac_rule("list", "workloads", "kueue.x-k8s.io")
        self._cluster.grant_rules(tenant, rule, namespace=self._job.namespace)
        tenant_session = DashboardSession(self._deployment.web.url, self._cluster.tokens[tenant])
        tenant_session.get_page("/api/v1/status")  # the reviews of a new token are not a page's time
        for template in routes.PAGES.values():
            path = template.format(**self._fields)
            first_seconds = self._session.measure_page(path, run_count=1)
            basis = f"the first request takes {format_value(first_seconds)}"
            if tenant_session.get_page(path, expected_statuses=(200, 403)).ok:
                basis += f"; a tenant's takes {format_value(tenant_session.measure_page(path, run_count=3))}"
            yield Measurement(f"`{template}`", self._session.measure_page(path, run_count=5), limit, basis=basis)

    def measure_simulations(self) -> Iterator[Measurement]:
        with self._deployment.track_peak_memory() as peaks:
            yield from self._time_simulations()
        web_basis = f"the web process: {peaks[self._deployment.web.pid]:.0f} MiB"
        yield Measurement("The largest process's peak memory", max(peaks.values()), 600, "MiB", web_basis)

    def _time_simulations(self) -> Iterator[Measurement]:
        limit, basis = self._kubectl.compute_goal(_LIST_WORKLOADS_ARGUMENTS, speedup=40)
        first_seconds = self._measure_post("check", self._build_new_job(), run_count=1)
        yield Measurement("The first check, which loads its cohort tree", first_seconds, limit, basis=basis)
        yield Measurement("A check of one job", self._measure_post("check", self._build_new_job()), limit)
        for name, template in routes.PREVIEWS.items():
            action = name.removeprefix("api:").replace("_", "-")
            body = {
                key: value.format(**self._fields) if isinstance(value, str) else value
                for key, value in template.items()
            }
            seconds = self._measure_post(f"actions/{action}", body | {"dry_run": True})
            yield Measurement(f"A preview of `{action}`", seconds, limit)
        for template in routes.SIMULATED_PAGES.values():
            seconds = self._session.measure_page(template.format(**self._fields), self._options.runs)
            yield Measurement(f"`{template}`", seconds, limit)

        limit, basis = self._kubectl.compute_goal(_LIST_WORKLOADS_ARGUMENTS, speedup=10)
        for label, queue in (("the longest queue", self._plan.queues[0]), ("a short queue", self._plan.queues[1])):
            manifest = build_cluster_queue(self._plan, queue, self._plan.now)
            doubled = replace(queue, quota={flavor: quota + quota for flavor, quota in queue.quota.items()})
            mistyped = copy.deepcopy(manifest)
            mistyped["spec"]["resourceGroups"][0]["flavors"][0]["name"] += "x"
            for action, changed in (
                ("doubling the quota of", build_cluster_queue(self._plan, doubled, self._plan.now)),
                ("mistyping a flavor of", mistyped),
                ("draining", manifest | {"spec": manifest["spec"] | {"stopPolicy": "HoldAndDrain"}}),
            ):
                seconds = self._measure_post("check", changed)
                yield Measurement(f"A what-if of {action} {label}", seconds, limit, basis=basis)

    def measure_commands(self) -> Iterator[Measurement]:
        web = self._deployment.web
        directory, blocked_job = web.data_dir.parent, self._build_new_job()
        blocked_job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = "missing"
        (directory / "job.json").write_text(json.dumps(self._build_new_job()))
        (directory / "blocked-job.json").write_text(json.dumps(blocked_job))
        fields = self._fields | {"url": web.url, "directory": directory}
        environment = web.env | {"KUEUEUI_TOKEN": OPERATOR_TOKEN}
        write_queue_totals(self._cluster, self._plan)
        for name, variants in routes.COMMANDS.items():
            for arguments, kubectl_arguments, speedup in variants:
                limit, basis = self._kubectl.compute_goal(kubectl_arguments.format(**fields), speedup)
                command = [SCRIPTS_DIRECTORY / "kueueui", name, *shlex.split(arguments.format(**fields))]
                times, label = measure_answers(command, environment), f"`kueueui {name} {arguments}`"
                if times.first_answer is not None:
                    yield Measurement(f"{label}: its first answer", times.first_answer, limit, basis=basis)
                    label = f"{label}: its end"
                    limit, basis = None, f"beside {self._kubectl.compute_goal(_LIST_WORKLOADS_ARGUMENTS)[1]}"
                yield Measurement(label, times.end, limit, basis=basis)

    def _build_new_job(self) -> dict:
        job = manifests.build_batch_job(self._job)
        metadata = {"name": "new", "namespace": self._job.namespace, "labels": job["metadata"]["labels"]}
        spec = {"template": {"spec": job["spec"]["template"]["spec"]}}
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}

    def _measure_post(self, endpoint: str, body: dict, run_count: int = 0) -> float:
        """A refusal at the simulation's timeout counts as its duration."""

        def post_body() -> None:
            response = self._session.post(f"{self._deployment.web.url}/api/v1/{endpoint}", json=body, timeout=600)
            if response.status_code != 429:
                response.raise_for_status()

        return measure_median(post_body, run_count or self._options.runs)
