"""Runs the steps in Celery workers: `celery -A kueueui.drivers.celery worker`, and one `beat`.

Every SCHEDULE_SECONDS, beat enqueues a task for each step whose lease is free. A task that acquires the lease runs the
step until the worker stops or loses the lease. Redis is therefore needed only for failover.
"""

import os
from typing import Any

from celery import Celery, beat, signals
from django.conf import settings
from django.db import Error, connection

from kueueui.drivers.bootstrap import set_up_for_cluster, tune_interpreter, validate_notification_settings
from kueueui.notifications.routes import NotifyConfigError

# These import models, so they must load after Django is set up.
lazy from kueueui.mirror.lease import LeaseManager, list_leased_steps
lazy from kueueui.sync.registry import STEPS, get_enabled_steps
lazy from kueueui.sync.runner import run_step

if not os.environ.get("REDIS_URL"):
    raise SystemExit("kueueui: Celery needs REDIS_URL. Without it, `kueueui serve` runs the background steps itself.")
try:
    validate_notification_settings()
except NotifyConfigError as error:
    raise SystemExit(f"kueueui: {error}") from None
set_up_for_cluster()

SCHEDULE_SECONDS = 2
REDIS_TIMEOUT_SECONDS = 5
QUEUE_NAME = "kueueui"
MAX_QUEUE_LENGTH = 3 * len(STEPS)


class BoundedScheduler(beat.Scheduler):
    """An in-memory scheduler that drops the oldest tasks: only a worker discards expired ones, and all may be down."""

    def tick(self, *_: Any, **__: Any) -> float:
        """Enqueue the steps that no worker runs, and return the seconds until the next call."""
        try:
            leased_steps = list_leased_steps()
        except Error:
            connection.close()
            leased_steps = set()  # the workers may still reach the database
        for step in STEPS:
            if step.name not in leased_steps:
                self.apply_entry(self.schedule[step.name], self.producer)
        return SCHEDULE_SECONDS

    def apply_async(self, entry: Any, producer: Any = None, advance: bool = True, **kwargs: Any) -> Any:
        result = super().apply_async(entry, producer, advance, **kwargs)
        producer.channel.client.ltrim(QUEUE_NAME, 0, MAX_QUEUE_LENGTH - 1)
        return result


app = Celery("kueueui", broker=settings.REDIS_URL, fixups=[])
app.conf.update(
    beat_schedule={
        step.name: {
            "task": "kueueui.step",
            "args": [step.name],
            "schedule": SCHEDULE_SECONDS,
            "options": {"expires": 10},
        }
        for step in STEPS
    },
    beat_scheduler=f"{__name__}:BoundedScheduler",
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    broker_transport_options={
        # Periodic tasks need no redelivery, and restoring them during a Redis outage stops kombu's consumer for good.
        "ack_emulation": False,
        "socket_connect_timeout": REDIS_TIMEOUT_SECONDS,
        "socket_timeout": REDIS_TIMEOUT_SECONDS,
        "socket_keepalive": True,
    },
    task_default_queue=QUEUE_NAME,
    task_ignore_result=True,
    # One worker may run every step, and still needs free threads to consume the periodic tasks.
    worker_pool="threads",
    worker_concurrency=2 * len(STEPS),
    worker_prefetch_multiplier=1,
    worker_enable_prefetch_count_reduction=False,
)
_lease_manager = LeaseManager()


@app.task(name="kueueui.step")
def run_step_task(step_name: str) -> None:
    for step in get_enabled_steps():
        if step.name == step_name:
            run_step(step, _lease_manager)


@signals.setup_logging.connect
def _preserve_logging_config(**_: Any) -> None:
    """Celery does not override Django's LOGGING when this signal has a receiver."""


@signals.worker_ready.connect
def _handle_worker_ready(**_: Any) -> None:
    tune_interpreter()


@signals.worker_shutting_down.connect
def _handle_worker_shutdown(**_: Any) -> None:
    _lease_manager.close()
