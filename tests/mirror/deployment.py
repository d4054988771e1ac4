"""A dashboard under test, with its fault-injecting proxy, its cluster and a traffic generator."""

from contextlib import contextmanager, suppress

import requests

from tests.harness import make_unique_name, wait_until
from tests.mirror.inspector import DatabaseInspector
from tests.mirror.proxy import build_error_response
from tests.mirror.traffic import TrafficGenerator

CLASS_MISSING = "workload-priority-class-missing"
# Settings that make the dashboard detect a fault quickly.
SHORT_TIMEOUTS = {"KUEUEUI_WATCH_SECONDS": 2, "KUEUEUI_LEASE_SECONDS": 3}


def limit_page_size(request):
    """An interceptor that limits every list to two items per page."""
    if request.is_list:
        request.query["limit"] = "2"


class Deployment:
    def __init__(self, cluster, proxy, dashboard) -> None:
        self.cluster = cluster
        self.proxy = proxy
        self.dashboard = dashboard
        self.inspector = DatabaseInspector(dashboard, cluster)
        self.traffic = TrafficGenerator(cluster)
        self.tenant = self.traffic.tenant
        self._blocked_jobs = []
        self.create_blocked_job()

    @contextmanager
    def run_under_traffic(self):
        """Generate traffic during the block, then assert that no record, verdict or event is lost or duplicated."""
        self.proxy.requests.clear()
        with self.traffic.generate_changes():
            self.create_blocked_job()
            try:
                yield self
            finally:
                self.proxy.clear_faults()
        wait_until(lambda: all(map(self._get_warning_counts, self._blocked_jobs)), timeout=60, interval=0.3)
        assert [self._get_warning_counts(job) for job in self._blocked_jobs] == [[1]] * len(self._blocked_jobs)
        self.inspector.wait_until_consistent()

    def create_blocked_job(self) -> None:
        self._blocked_jobs.append(self.tenant.create_job(make_unique_name("stuck"), priority_class="absent"))

    def _get_warning_counts(self, job: dict) -> list[int]:
        """Return the `count` field of each Event that kueueui wrote on `job`."""
        selector = f"source=kueueui,involvedObject.uid={job['metadata']['uid']}"
        events = self.cluster.list_objects("v1", "Event", self.tenant.name, fieldSelector=selector)
        return [event["count"] for event in events]

    def get_list_requests(self, plural: str) -> list:
        return [request for request in self.proxy.requests if request.resource == plural and request.is_list]

    def expire_cursor(self, plural: str, next_interceptor) -> None:
        """Answer the next watch of `plural` with 410 Gone, and pass other requests to `next_interceptor`."""
        expired_watches = []

        def intercept_request(request):
            if request.resource == plural and request.is_watch and not expired_watches:
                expired_watches.append(request)
                _, status_object, _ = build_error_response(410)
                return 200, {"type": "ERROR", "object": status_object}, {}
            return next_interceptor(request)

        self.proxy.interceptor = intercept_request

    @contextmanager
    def stall_list_and_action(self, job_count: int):
        """Run the block while a Job relist and an action are both stalled, then assert that the action completes once.

        The action creates a priority class and patches the `job_count` jobs that use it. The last PATCH stalls.
        """
        class_name = make_unique_name("class")
        job_names = [f"{class_name}-{index:02}" for index in range(job_count)]
        for job_name in job_names:
            self.tenant.create_job(job_name, priority_class=class_name)
        wait_until(lambda: self.inspector.read_cause_codes(self.tenant.name, job_names[-1]))

        def should_stall(request):
            return "continue" in request.query or (request.method, request.resource) == ("PATCH", job_names[-1])

        self.proxy.should_stall = should_stall
        parameters = {"kind": "WorkloadPriorityClass", "name": class_name, "value": 5}
        with suppress(requests.Timeout):
            self.dashboard.post("/api/v1/actions/create-priority-class", json=parameters, timeout=0.5)
        self.expire_cursor("jobs", limit_page_size)
        wait_until(lambda: {"GET", "PATCH"} <= {sent.method for sent in self.proxy.requests if should_stall(sent)})
        wait_until(lambda: self.inspector.read_watch_state("Job").received_count == 2)
        assert {job.name for job in self.inspector.read_records("Job").values()} >= set(job_names)
        yield
        audit_query = f"SELECT name, result FROM actions_auditentry WHERE name LIKE '{class_name}%' ORDER BY name"
        expected_rows = [(name, "done") for name in [class_name, *job_names]]
        wait_until(lambda: self.inspector.execute_sql(audit_query) == expected_rows, timeout=60, interval=0.3)
        timeline_rows = self.inspector.execute_sql(
            "SELECT name FROM verdicts_timelineentry JOIN verdicts_job j ON job_id = j.id WHERE type = 'action'"
        )
        assert sorted(name for (name,) in timeline_rows if name.startswith(class_name)) == job_names
