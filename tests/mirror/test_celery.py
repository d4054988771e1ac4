"""Fault injection against the Celery driver: two beats and two workers on Redis and PostgreSQL, under traffic."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from kueueui.sync.registry import STEPS
from tests.harness import PostgreSQL, Process, Redis, build_product_environment, wait_until
from tests.harness.dashboard import SCRIPTS_DIRECTORY
from tests.harness.environment import SECRET_KEY
from tests.harness.receivers import MailServer, WebhookReceiver
from tests.mirror.deployment import SHORT_TIMEOUTS, Deployment
from tests.mirror.proxy import FaultProxy
from tests.mirror.traffic import Tenant
from tests.verdicts.live_jobs import LiveJob, get_job_resource

CELERY_COMMAND = [SCRIPTS_DIRECTORY / "celery", "-A", "kueueui.drivers.celery"]


def read_lease_holders(deployment):
    return dict(deployment.inspector.execute_sql("SELECT step, holder FROM mirror_steplease WHERE expires_at > now()"))


def has_failed_over(deployment, initial_holders):
    """Return whether every step in `initial_holders` now has a different holder."""
    current_holders = read_lease_holders(deployment)
    return current_holders.keys() == initial_holders.keys() and not current_holders.items() & initial_holders.items()


@pytest.fixture(scope="module")
def shared_deployment(module_start_cluster, module_serve, tmp_path_factory):
    """`deployment.workers[0]` holds every step's lease, and `deployment.workers[1]` is the standby."""
    directory, cluster = tmp_path_factory.mktemp("celery"), module_start_cluster()
    cluster.bind_shipped_roles("dashboard", "read", "events", "actions")
    with PostgreSQL() as postgresql, Redis(directory) as redis, FaultProxy(cluster) as proxy, ExitStack() as stack:
        env = {"DATABASE_URL": postgresql.create_database(), "REDIS_URL": redis.url, "KUEUEUI_SECRET_KEY": SECRET_KEY}
        env |= SHORT_TIMEOUTS | {"KUBECONFIG": cluster.write_kubeconfig("dashboard", server=proxy.url)}
        webhook, notified_tenant = stack.enter_context(WebhookReceiver()), Tenant(cluster)
        mail_server = stack.enter_context(MailServer())
        urls = (webhook.url, f"{mail_server.url}&to=ops@example.org")
        env["KUEUEUI_NOTIFY"] = json.dumps([{"url": url, "namespaces": [notified_tenant.name]} for url in urls])
        deployment = Deployment(cluster, proxy, module_serve(env=env, ready=False))
        deployment.webhook, deployment.mail_server, deployment.notified_tenant = webhook, mail_server, notified_tenant

        def start_celery(role, name):
            process = Process(
                [*CELERY_COMMAND, role], directory / f"{name}.log", env=deployment.dashboard.env, cwd=directory
            )
            stack.callback(lambda: print(name, process.log))
            stack.callback(process.stop)
            return process

        deployment.dashboard.wait_until(lambda: deployment.dashboard.get("/healthz").ok)
        assert deployment.dashboard.get("/readyz").status_code == 503
        deployment.beats = [start_celery("beat", "beat"), start_celery("beat", "second-beat")]
        deployment.workers = [start_celery("worker", "worker")]
        deployment.dashboard.wait_until_ready()
        wait_until(lambda: len(read_lease_holders(deployment)) == len(STEPS))
        deployment.workers.append(start_celery("worker", "second-worker"))
        deployment.postgresql, deployment.redis = postgresql, redis
        yield deployment


@pytest.fixture
def deployment(shared_deployment):
    with shared_deployment.run_under_traffic():
        yield shared_deployment


def test_steps_keep_their_leases_with_two_beats_and_redis_outage(deployment):
    initial_holders = read_lease_holders(deployment)
    deployment.redis.client.flushall()
    deployment.redis.stop()
    try:
        job = deployment.tenant.create_job("without-redis")
        assert wait_until(
            lambda: deployment.inspector.read_cause_codes(deployment.tenant.name, job["metadata"]["name"])
        )
    finally:
        deployment.redis.start()
    assert read_lease_holders(deployment) == initial_holders
    assert not any("Unrecoverable error" in worker.log for worker in deployment.workers)


def test_jobs_that_end_during_a_failover_keep_their_history(shared_deployment):
    deployment, cluster, dashboard = shared_deployment, shared_deployment.cluster, shared_deployment.dashboard
    namespace, (holder, standby) = cluster.create_namespace(), deployment.workers
    initial_holders, known = read_lease_holders(deployment), LiveJob(cluster, namespace, "known")
    wait_until(lambda: get_job_resource(dashboard, namespace, "known")["workload"])
    standby.send_signal(signal.SIGSTOP)  # so that it takes over only after both jobs are gone
    try:
        holder.stop()
        unseen = LiveJob(cluster, namespace, "unseen")
        wait_until(lambda: time.time() > unseen.created_at + 2)
        for job in (known, unseen):
            job.admit(job.created_at + 1).save_workload().finish_workload(job.created_at + 2, "Succeeded")
            job.save_workload().delete()
    finally:
        standby.send_signal(signal.SIGCONT)
    wait_until(lambda: has_failed_over(deployment, initial_holders), timeout=60)
    holder.start()
    deployment.workers.reverse()

    def read_history(name):
        verdict = get_job_resource(dashboard, namespace, name)
        assert verdict["deleted_at"]
        admissions = get_job_resource(dashboard, namespace, name, "/admissions")["results"]
        return verdict["outcome"], verdict["wait_seconds"], verdict["requests"], [row["ending"] for row in admissions]

    def assert_histories_complete():
        assert [read_history(name) for name in ("known", "unseen")] == [("succeeded", 1, {"cpu": 4}, ["succeeded"])] * 2
        return True

    wait_until(assert_histories_complete)  # Jobs and Workloads have separate watches


def test_steps_fail_over_when_worker_is_killed_during_list_action_and_notification(deployment):
    initial_holders, webhook = read_lease_holders(deployment), deployment.webhook
    for index in range(20):
        deployment.notified_tenant.create_job(f"tune-{index}", "urgnet")
    sent_query = "SELECT 1 FROM notifications_destination WHERE sent_at > 0"
    wait_until(lambda: len(deployment.inspector.execute_sql(sent_query)) == 2)
    with deployment.stall_list_and_action(job_count=26):  # above the count that the web process sends synchronously
        deployment.notified_tenant.create_job("before-kill", "other")
        deployment.workers[0].stop()
        deployment.proxy.clear_faults()
        wait_until(lambda: has_failed_over(deployment, initial_holders), timeout=60)
        deployment.workers[0].start()
        deployment.workers.reverse()
    wait_until(lambda: "before-kill" in webhook.titles[-1])
    assert [title.split()[0] for title in webhook.titles] == ["20", "Job"]
    wait_until(lambda: len(deployment.mail_server.mails) >= 2)
    assert [mail["Subject"] for _, mail in deployment.mail_server.mails] == webhook.titles


def test_paused_worker_detects_lost_leases_on_resume(deployment):
    initial_holders, paused_worker = read_lease_holders(deployment), deployment.workers[0]
    paused_worker.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: has_failed_over(deployment, initial_holders), timeout=60)
        deployment.create_blocked_job()
        deployment.traffic.wait_for_changes()
    finally:
        paused_worker.send_signal(signal.SIGCONT)
    deployment.workers.reverse()
    wait_until(lambda: "The mirror step lost its lease to another process" in paused_worker.log)
    # The new holder cannot renew a lease while it waits for the paused worker's locks, so it may expire briefly.
    assert wait_until(lambda: has_failed_over(deployment, initial_holders))


def test_redis_queue_is_bounded_while_workers_are_paused(deployment):
    redis_client = deployment.redis.client
    for worker in deployment.workers:
        worker.send_signal(signal.SIGSTOP)
    try:
        message = wait_until(lambda: redis_client.lindex("kueueui", 0))
        redis_client.rpush("kueueui", *[message] * 1000)
        wait_until(lambda: redis_client.llen("kueueui") <= 3 * len(STEPS))
    finally:
        redis_client.delete("kueueui")
        for worker in deployment.workers:
            worker.send_signal(signal.SIGCONT)


def test_steps_recover_after_postgresql_restart(deployment):
    deployment.postgresql.stop()
    try:
        assert deployment.dashboard.get("/readyz").status_code == 503
        assert deployment.dashboard.get("/healthz").ok
        deployment.traffic.wait_for_changes()
    finally:
        deployment.postgresql.start()
    deployment.dashboard.wait_until_ready()
    # Either worker may hold the leases now. On SIGTERM, a worker releases its leases immediately.
    assert deployment.workers[1].stop(signal.SIGTERM) == 0
    deployment.workers[1].start()


def test_redis_command_times_out_when_the_server_stops_answering(redis_server, tmp_path):
    script = f"""
import os, signal
from kueueui.drivers.celery import app
client = app.connection_for_write().default_channel.client
os.kill({redis_server.process.pid}, signal.SIGSTOP)
client.ping()
"""
    variables = {"REDIS_URL": redis_server.url, "KUEUEUI_SQLITE_FILE": tmp_path / "database"}
    environment = build_product_environment(tmp_path, variables)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60)
    assert "redis.exceptions.TimeoutError" in result.stderr
