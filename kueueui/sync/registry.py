"""The registry of background steps, shared by all drivers."""

from functools import partial

from django.conf import settings

from kueueui.actions.dispatcher import dispatch_actions
from kueueui.actions.events.recorder import record_warning_events
from kueueui.notifications.step import run_notifications_step
from kueueui.sync.diagnose import run_diagnose_step
from kueueui.sync.estimates import run_estimates_step
from kueueui.sync.mirror import run_mirror_step
from kueueui.sync.replays import run_replays_step
from kueueui.sync.retention import run_retention_step
from kueueui.sync.runner import Step
from kueueui.sync.workers import run_worker_step
from kueueui.verdicts.store.history_sampler import sample_history
from kueueui.verdicts.store.samples import SAMPLE_INTERVAL_SECONDS

STEPS: list[Step] = [
    Step("mirror", run_mirror_step, interval_seconds=0, process="mirror"),
    Step("diagnose", run_diagnose_step, interval_seconds=0, process="diagnose"),
    Step("warnings", record_warning_events, interval_seconds=0, is_enabled=lambda: settings.KUEUEUI_EVENTS),
    Step("notifications", run_notifications_step, interval_seconds=0),
    Step("actions", dispatch_actions, interval_seconds=1, is_enabled=lambda: settings.KUEUEUI_ACTIONS),
    Step("history", sample_history, interval_seconds=SAMPLE_INTERVAL_SECONDS, runs_in_replay=True),
    Step("estimates", run_estimates_step, interval_seconds=1, process="estimates", niceness=10, runs_in_replay=True),
    Step("replays", run_replays_step, interval_seconds=2, serves_requests=True),
    Step("retention", run_retention_step, interval_seconds=30, runs_in_replay=True),
    *(
        Step(f"worker/{name}", partial(run_worker_step, name, kubeconfig), interval_seconds=0, process=f"worker/{name}")
        for name, kubeconfig in settings.KUEUEUI_WORKERS.items()
    ),
]


def get_enabled_steps() -> list[Step]:
    return [step for step in STEPS if step.is_enabled()]
