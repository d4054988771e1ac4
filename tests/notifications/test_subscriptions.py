"""Subscriptions: the inbox, mail, the access check before each message, and the ways to stop."""

import io
import re
from unittest import mock

import pytest
from django.db import connection
from django.test import Client, RequestFactory

from kueueui.accounts.actor import Actor
from kueueui.accounts.identity import store_profile_claims
from kueueui.cli import backup_format
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.users import User
from kueueui.mirror.lease import LeaseLostError
from kueueui.notifications import composer, outbox, subscriptions
from kueueui.notifications.delivery_status import list_delivery_statuses
from kueueui.notifications.models import Destination, Message, Subscription
from kueueui.notifications.step import Notifier
from kueueui.notifications.unsubscribe_tokens import build_unsubscribe_path
from tests import builders
from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.notifications.environment import build_blocked_job
from tests.web.helpers import OTHER_TENANT_OBJECTS, TEAM_TENANTS, get_page_text

ADDRESS = "reader@example.org"


@pytest.fixture
def tenants(monkeypatch):
    """The user's namespaces. tests/browser/test_notifications.py has the same check with an API server."""
    visible_tenants = dict(TEAM_TENANTS)
    monkeypatch.setattr(outbox, "fetch_visible_tenant", lambda user, namespace: visible_tenants.get(namespace))
    return visible_tenants


@pytest.fixture
def user(env, tenants, mail_server, settings):
    settings.KUEUEUI_MAIL_URL = mail_server.url
    client = create_scoped_client(tenants)
    session = client.session
    session["verified_email"] = ADDRESS
    session.save()
    env.start()
    return client


def subscribe(client, target, name="", namespace="team"):
    parameters = {"target": target, "namespace": namespace, "kind": "workload", "name": name}
    return client.post("/notifications/subscribe/", parameters)


def claim_titles(client):
    return [message["title"] for message in client.post("/notifications/claim/").json()["messages"]]


def test_subscriber_to_one_job_gets_each_message_once_by_browser_and_by_mail(env, user, mail_server):
    env.set_workload("tune-1", "pending")
    env.set_workload("tune-2", "pending")
    assert subscribe(user, "job", "tune-1").status_code == subscribe(user, "job", "tune-1").status_code == 302
    assert "Stop notifying me" in get_page_text(user.get("/jobs/team/workload/tune-1/"))
    for state in ("running", "Succeeded"):
        env.set_workload("tune-1", state)
        env.set_workload("tune-2", state)
        env.advance_clock(9)
    expected_titles = ["Workload team/tune-1 has started", "Workload team/tune-1 has finished"]
    assert (claim_titles(user), claim_titles(user)) == (expected_titles, [])
    assert [(to, mail["Subject"]) for to, mail in mail_server.mails] == [([ADDRESS], each) for each in expected_titles]
    text = get_page_text(user.get("/notifications/"))
    assert expected_titles[0] in text and "What you follow Nothing yet" in text
    assert claim_titles(create_operator_client()) == []


def test_overlapping_subscriptions_send_one_message_and_an_owner_label_grants_nothing(env, user, mail_server):
    env.apply(*OTHER_TENANT_OBJECTS)
    env.set_workload("tune-1", "pending", user="reader")
    subscribe(user, "sweep", "tune-1")
    subscribe(user, "mine")
    env.advance_clock(0)
    for namespace in ("team", "secret-team"):
        env.apply(build_blocked_job("tune-2", labels={"user": "reader"}, namespace=namespace))
    env.apply(build_blocked_job("theirs", "other", labels={"user": "bob"}))
    env.advance_clock()
    assert [title.partition(":")[0] for title in claim_titles(user)] == ["Job team/tune-2 is blocked"]
    assert len(mail_server.mails) == 1 and "secret" not in user.get("/notifications/").text


def test_nothing_is_sent_after_access_is_revoked_or_while_it_cannot_be_confirmed(env, user, tenants, mail_server):
    subscribe(user, "mine")
    env.apply(build_blocked_job("train", labels={"user": "reader"}))
    with mock.patch.object(outbox, "fetch_visible_tenant", side_effect=ClusterError("down")):
        env.advance_clock(15)
    assert list_delivery_statuses()[0][1:3] == (1, "the cluster did not confirm the subscriber's access")
    tenants["team"] = "the UID of a new namespace with the same name"
    env.advance_clock()
    assert list_delivery_statuses()[0][1:] == (0, "", None)
    assert (mail_server.mails, claim_titles(user)) == ([], [])


def sign_in(*groups):
    request = RequestFactory().get("/")
    request.session = {}
    store_profile_claims(request, Actor(User("reader", groups=groups)), {"email": ADDRESS, "email_verified": True})


def test_mail_names_jobs_only_for_a_day_after_the_groups_were_confirmed(env, user, mail_server, monkeypatch):
    def send_after(hours, name):
        env.clock.shift(hours * 3600)
        env.apply(build_blocked_job(name, name, labels={"user": "reader"}))
        env.advance_clock(9)
        return [mail["Subject"].partition(":")[0] for _, mail in mail_server.mails]

    def fetch_visible_tenant(reviewed_user, namespace):
        return TEAM_TENANTS[namespace] if "members" in reviewed_user.groups else None

    monkeypatch.setattr(outbox, "fetch_visible_tenant", fetch_visible_tenant)
    subscribe(user, "mine")
    sign_in("members")
    expected_subjects = ["Job team/alpha is blocked", outbox.REMINDER_TITLE]
    assert send_after(23, "alpha") == expected_subjects[:1]
    assert send_after(2, "beta") == send_after(1, "gamma") == expected_subjects
    assert not re.search("team|beta", mail_server.mails[1][1].get_content())
    sign_in("members")
    assert send_after(0, "delta") == [*expected_subjects, "Job team/delta is blocked"]
    sign_in()
    assert len(send_after(0, "epsilon")) == len(send_after(25, "zeta")) == 3


def test_mail_queue_is_bounded_and_the_inbox_gets_every_message(env, user, mail_server, monkeypatch):
    monkeypatch.setattr(composer, "MAX_QUEUED_MESSAGES", 2)
    mail_server.rejected_addresses.add(ADDRESS)
    subscribe(user, "mine")
    env.apply(*(build_blocked_job(name, name, labels={"user": "reader"}) for name in ("alpha", "beta", "gamma")))
    env.advance_clock(9)
    assert (Message.objects.filter(is_queued=True).count(), len(claim_titles(user))) == (2, 3)


def test_link_does_not_stop_another_persons_subscription_with_a_reused_id(env, user):
    subscribe(user, "mine")
    subscription = Subscription.objects.get()
    path = build_unsubscribe_path(Message(subscription=subscription, destination_id="user/0123456789"))
    assert "have stopped" in Client().post(path).text and Subscription.objects.exists()


def test_restore_keeps_later_opt_outs_and_recreates_other_subscriptions(transactional_db, env, user):
    names = ["kept", "lost", "resubscribed", "stopped-by-link", "stopped-on-page"]
    for name in names:
        env.set_workload(name, "pending")
        subscribe(user, "job", name)
    by_name = dict(zip(names, Subscription.objects.order_by("id"), strict=True))
    backup_format.write_backup(file := io.BytesIO())

    by_name["lost"].delete()  # absent from the replaced database, but not cancelled
    for name in ("resubscribed", "stopped-on-page"):
        user.post("/notifications/unsubscribe/", {"id": by_name[name].id})
    subscribe(user, "job", "resubscribed")
    stopped = by_name["stopped-by-link"]
    Client().post(build_unsubscribe_path(Message(subscription=stopped, destination_id=stopped.subscriber_id)))
    user.post("/notifications/mail/", {"enabled": "false"})

    for _ in range(2):  # the second restore needs the opt-outs that the first carried over
        backup_format.restore_backup(io.BytesIO(file.getvalue()), replace=True)
        restored = Subscription.objects.order_by("id").values_list("title", "subscriber__is_mail_enabled")
        assert list(restored) == [(f"Workload team/{name}", False) for name in names[:3]]


class FailingNotifier:
    """Is killed between every second INSERT and its commit. A new worker then continues from the database."""

    def __init__(self):
        self._notifier, self._insert_count, self.failover_count = Notifier(lambda: None), 0, 0

    def _fail_after_insert(self, execute, sql, *arguments):
        result = execute(sql, *arguments)
        if sql.startswith("INSERT"):
            self._insert_count += 1
            if self._insert_count % 2:
                raise LeaseLostError
        return result

    def run_once(self):
        try:
            with connection.execute_wrapper(self._fail_after_insert):
                self._notifier.run_once()
        except LeaseLostError:
            self._notifier = Notifier(lambda: None)
            self.failover_count += 1


def test_every_event_is_sent_once_when_workers_are_killed_before_a_commit(env, user, mail_server):
    env.start(
        {"on": ["blocked", "started", "preempted", "failed", "finished", "waiting", "finding"], "waitLimit": "1h"}
    )
    subscribe(user, "mine")
    env.notifier = worker = FailingNotifier()
    env.set_workload("tune-0", "pending", user="reader")
    env.set_workload("tune-1", "pending", user="reader")
    env.advance_clock(3700, step_seconds=370)
    env.apply(build_blocked_job("train", labels={"user": "reader"}))
    env.advance_clock(60, step_seconds=6)
    for name, state in (("0", "running"), ("0", "preempted"), ("0", "Failed"), ("1", "Succeeded")):
        env.set_workload(f"tune-{name}", state, user="reader")
        env.advance_clock(60, step_seconds=6)
    env.apply(builders.build_local_queue("new", "typo"))
    env.advance_clock(60, step_seconds=6)
    finding_title = "1 new fault in the cluster's setup"
    assert env.webhook.titles.count(finding_title) == 2  # the missing class, and the missing ClusterQueue
    waiting_title, *job_titles = (title for title in env.webhook.titles if title != finding_title)
    assert waiting_title == "2 jobs of the sweep team/tune have waited more than 1 h"
    assert [title.partition(":")[0] for title in job_titles] == [
        "Job team/train is blocked",
        "Sweep team/tune has begun",
        "1 job of the sweep team/tune was preempted",
        "1 job of the sweep team/tune has failed",
        "Sweep team/tune is done",
    ]
    assert [mail["Subject"] for _, mail in mail_server.mails] == claim_titles(user) == job_titles
    assert worker.failover_count >= 14


def test_link_in_a_mail_stops_its_subscription_without_a_sign_in(env, user, mail_server):
    subscribe(user, "mine")
    env.apply(build_blocked_job("train", labels={"user": "reader"}))
    env.advance_clock(15)
    [(_, mail)] = mail_server.mails
    path = re.search(r"Stop these messages: https://why.example.org(\S+)", mail.get_content())[1]
    assert mail["List-Unsubscribe"].strip() == f"<https://why.example.org{path}>"
    anonymous = Client(enforce_csrf_checks=True)
    assert "Stop these messages?" in anonymous.get(path).text
    assert anonymous.post(path[:-2] + "/").status_code == 404 and Subscription.objects.exists()
    assert "have stopped" in anonymous.post(path).text
    env.apply(build_blocked_job("second", "other", labels={"user": "reader"}))
    env.advance_clock(700, step_seconds=70)
    assert len(mail_server.mails) == 1 and not Destination.objects.exists()


def test_rejected_mail_is_retried_until_the_subscriber_turns_mail_off(env, user, mail_server):
    mail_server.rejected_addresses.add(ADDRESS)
    subscribe(user, "mine")
    env.apply(build_blocked_job("train", labels={"user": "reader"}))
    env.advance_clock(12)
    assert "mail to subscribers The message was rejected Failing 1" in get_page_text(
        create_operator_client().get("/status/")
    )
    assert "mail to subscribers" not in get_page_text(user.get("/status/"))
    user.post("/notifications/mail/", {"enabled": "false"})
    mail_server.rejected_addresses.clear()
    env.advance_clock()
    assert not mail_server.mails and len(claim_titles(user)) == 1


@pytest.mark.parametrize("address", ["", "a@example.org, b@example.org", "a@[127.0.0.1]", "a@example.org\nBcc: b"])
def test_mail_needs_one_plain_verified_address(env, user, mail_server, address):
    session = user.session
    session["verified_email"] = address
    session.save()
    subscribe(user, "mine")
    env.apply(build_blocked_job("train", labels={"user": "reader"}))
    env.advance_clock(15)
    assert not mail_server.mails and len(claim_titles(user)) == 1


def test_subscription_to_own_jobs_expires_unless_the_person_visits(env, user):
    subscribe(user, "mine")
    for name, idle_days, expected_count in (("alpha", 20, 1), ("beta", 20, 1), ("gamma", 31, 0)):
        env.clock.shift(idle_days * 86400)
        env.apply(build_blocked_job(name, labels={"user": "reader"}))
        env.advance_clock(15)
        assert len(claim_titles(user)) == expected_count


def test_invalid_requests_are_rejected(env, user, monkeypatch):
    env.apply(*OTHER_TENANT_OBJECTS)
    env.set_workload("hidden", "pending", namespace="secret-team")
    env.set_workload("train", "pending")
    assert subscribe(user, "job", "hidden", "secret-team").status_code == 404
    assert subscribe(user, "sweep", "train").status_code == subscribe(user, "job", "\0").status_code == 404
    assert subscribe(user, "everything").status_code == 400
    assert user.post("/notifications/unsubscribe/", {"id": "9" * 30}).status_code == 400
    monkeypatch.setattr(subscriptions, "MAX_SUBSCRIPTIONS", 1)
    assert (subscribe(user, "mine").status_code, subscribe(user, "job", "train").status_code) == (302, 409)
    parameters = {"id": Subscription.objects.get().id}
    create_operator_client().post("/notifications/unsubscribe/", parameters)
    assert Subscription.objects.exists()
    user.post("/notifications/unsubscribe/", parameters)
    assert not Subscription.objects.exists()
