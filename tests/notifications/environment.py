"""Drives the notification step's parts on a frozen clock, from manifests through the real verdict store."""

import json
import time

from kueueui.mirror.models import MirrorState
from kueueui.mirror.store import put_records
from kueueui.notifications.outbox import OutboxSender
from kueueui.notifications.step import Notifier
from kueueui.records.snapshot import Changes
from kueueui.verdicts.store.writer import VerdictWriter
from tests import builders
from tests.builders import KUEUE_PREFIX, NOW, build_condition


def get_current_age():
    """Return the `age` that makes a builder use the current time."""
    return NOW - time.time()


def build_blocked_job(name, priority_class="urgnet", labels=None, **options):
    labels = {KUEUE_PREFIX + "priority-class": priority_class} | (labels or {})
    return builders.build_job(name, labels=labels, **{"age": get_current_age()} | options)


class NotifyEnvironment:
    def __init__(self, settings, clock, webhook):
        self.settings, self.clock, self.webhook = settings, clock, webhook
        self.writer, self.sender, self._ages = VerdictWriter(), None, {}
        self.apply(base=True)

    def start(self, *routes):
        """Start a new step with `routes`, whose URL defaults to the webhook's, and let it become current."""
        if routes:
            self.settings.KUEUEUI_NOTIFY = json.dumps([{"url": self.webhook.url} | route for route in routes])
        self.notifier, self.sender = Notifier(lambda: None), OutboxSender(lambda: None)
        for service in self.sender._services.values():
            service.request_rate_per_sec = 0
        self.advance_clock(12)

    def apply(self, *objects, removed=(), base=False):
        records = builders.build_records(*objects, base=base)
        put_records(records)
        self.writer.apply(Changes(time.time(), changed=records, removed=removed))

    def set_workload(self, name, state, namespace="team", **labels):
        """Create or update a Workload whose `state` is pending, running, preempted, Succeeded or Failed."""
        age = get_current_age()
        created_age, started_age = self._ages.get(name, (age, None))
        started_age = age if state == "running" or (started_age is None and state != "pending") else started_age
        self._ages[name] = created_age, started_age
        meta = {"namespace": namespace, "labels": labels, "age": created_age}
        if state in ("pending", "preempted"):
            evicted = [build_condition("Evicted", reason="Preempted", age=age)] if state == "preempted" else []
            return self.apply(builders.build_workload(name, status={"conditions": evicted}, **meta))
        conditions = [build_condition(type_, age=started_age) for type_ in ("QuotaReserved", "Admitted", "PodsReady")]
        conditions += [] if state == "running" else [build_condition("Finished", reason=state, age=age)]
        workload = builders.build_admitted_workload(name, meta=meta, cpu=1)
        workload["status"]["conditions"] = conditions
        return self.apply(workload)

    def delete_workload(self, name):
        self.apply(removed=[f"Workload.team.{name}"])

    def advance_clock(self, seconds=30, diagnosis_age=0, step_seconds=3):
        """Run the step every `step_seconds` for `seconds`, and return the titles that the webhook accepted."""
        previous_count = len(self.webhook.messages)
        for index in range(1 + seconds // step_seconds):
            self.clock.shift(step_seconds if index else 0)
            MirrorState.objects.update(heartbeat_at=time.time(), diagnosed_at=time.time() - diagnosis_age)
            self.notifier.run_once()
            self.drain_outbox()
        return self.webhook.titles[previous_count:]

    def drain_outbox(self):
        self.sender.start_due_attempts(time.time())
        while self.sender.wait_for_attempt(30):
            self.sender.record_results(time.time())
            self.sender.start_due_attempts(time.time())
