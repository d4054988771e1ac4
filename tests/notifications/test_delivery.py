"""The outbox, the configuration of routes, and `kueueui notify-test`."""

import json
import threading
import time

import pytest
from apprise import NotifyBase, NotifyFormat

from kueueui.cli.main import main
from kueueui.mirror.lease import LeaseLostError
from kueueui.notifications.delivery_status import list_delivery_statuses
from kueueui.notifications.escaping import ZERO_WIDTH_SPACE, escape_text
from kueueui.notifications.models import Message
from kueueui.notifications.outbox import ATTEMPTS_PER_ROUND, OutboxSender
from tests.harness import wait_until
from tests.harness.receivers import URL_SECRET, WebhookReceiver
from tests.notifications.environment import build_blocked_job


def test_failing_destination_is_retried_with_backoff_and_keeps_its_order(env, caplog):
    env.start({"name": "ops"})
    env.webhook.status = 503
    for name in ("alpha", "beta"):
        env.apply(build_blocked_job(name, name))
        env.advance_clock(12, step_seconds=1)
    assert len(env.webhook.requests) == 4  # after 0, 2, 6 and 14 seconds
    assert list_delivery_statuses() == [("ops", 2, "HTTP status 503", None)]
    assert [record.getMessage() for record in caplog.records if record.name != "apprise"] == [
        "Cannot send a notification (ops); retrying: HTTP status 503"
    ]
    env.webhook.status = 200
    env.start()
    assert [title.split()[1] for title in env.webhook.titles] == ["team/alpha", "team/beta"]
    assert list_delivery_statuses()[0][:3] == ("ops", 0, "")


def test_message_that_keeps_failing_lets_later_ones_go_first(env):
    env.start({})
    env.webhook.status = 400
    env.apply(build_blocked_job("alpha", "alpha"))
    env.advance_clock(9)
    env.apply(build_blocked_job("beta", "beta"))
    env.advance_clock(90)
    attempted_names = [payload["title"].split()[1] for _, payload in env.webhook.requests]
    assert attempted_names == ["team/alpha"] * ATTEMPTS_PER_ROUND + ["team/beta"]


def test_hung_destination_delays_no_other(env):
    with WebhookReceiver() as hung:
        hung.is_responding.clear()
        env.start({"url": hung.url, "name": "hung"}, {"name": "working"})
        for key in ("route/hung", "route/working") * 3:
            Message.objects.create(destination_id=key, title="Title", body="Body", created_at=time.time())

        def send_until_three_arrive():
            env.sender.record_results(time.time())
            env.sender.start_due_attempts(time.time())
            return len(env.webhook.messages) == 3 and hung.requests

        wait_until(send_until_three_arrive)
        assert len(hung.requests) == 1


def test_response_after_the_default_read_timeout_is_not_retried(env, monkeypatch):
    monkeypatch.setattr(NotifyBase, "socket_read_timeout", 0.01)
    env.start({"name": "ops"})
    env.webhook.is_responding.clear()
    Message.objects.create(destination_id="route/ops", title="Title", body="Body", created_at=time.time())
    threading.Timer(0.3, env.webhook.is_responding.set).start()
    assert env.advance_clock(6) == ["Title"]


def test_named_route_keeps_its_outbox_when_its_url_changes(env):
    with WebhookReceiver() as revoked:
        revoked.status = 404
        env.start({"url": revoked.url, "name": "ops"})
        env.apply(build_blocked_job("train"))
        env.advance_clock(9)
    env.start({"name": "ops"})
    assert len(env.webhook.messages) == 1


def test_markdown_destination_gets_escaped_text_and_one_link(env):
    env.start({"name": "ops"})
    env.sender._services["route/ops"].notify_format = NotifyFormat.MARKDOWN  # as Teams has
    Message.objects.create(destination_id="route/ops", title="T", body="*a* [b](c)", path="/jobs/?q=a_b", created_at=0)
    env.drain_outbox()
    text, _, link = env.webhook.messages[0]["message"].replace(ZERO_WIDTH_SPACE, "").splitlines()
    assert (text, link) == (r"\*a\* \[b\]\(c\)", "[Open in kueueui](https://why.example.org/jobs/?q=a_b)")


def test_sender_that_lost_its_lease_sends_nothing(env):
    def raise_lease_lost():
        raise LeaseLostError

    env.start({"name": "ops"})
    Message.objects.create(destination_id="route/ops", title="Title", body="Body", created_at=time.time())
    sender = OutboxSender(raise_lease_lost)
    with pytest.raises(LeaseLostError):
        sender.start_due_attempts(time.time())
    assert not sender.wait_for_attempt(0)


@pytest.mark.parametrize(
    "text",
    ["@all", "@**all**", "#general", "~town", "&lt;", "[a](b)", "mailto:a", "//host", "a.io", "a。io", "10.0.0.1"],
)
def test_escaping_breaks_mentions_and_links_invisibly(text):
    assert escape_text(text) != text == escape_text(text).replace(ZERO_WIDTH_SPACE, "")


def test_escaping_leaves_ordinary_text_alone():
    text = 'It needs 1.5 CPU at 12:30:00 UTC. See "tune-3": it is queued.'
    assert escape_text(text) == text


@pytest.mark.parametrize(
    ("routes", "expected_error"),
    [
        ("json://127.0.0.1/" + URL_SECRET, "not a valid JSON list"),
        ([{"url": URL_SECRET}], "$[0].url"),
        ([{"url": f"nosuch://{URL_SECRET}"}], "route 1 (nosuch) is not a valid Apprise URL"),
        ([{"url": "json://127.0.0.1", "on": ["stuck"]}], "stuck"),
        ([{"url": "json://127.0.0.1", "on": [f"json://{URL_SECRET}"]}], "wrong field"),
        ([{"url": "json://127.0.0.1", "namespace": "a"}], "unknown field `namespace`"),
        ([{"url": "json://127.0.0.1", "namespaces": []}], "$[0].namespaces"),
        ([{"url": "json://127.0.0.1", "namespaceSelector": "a=b=c"}], "not a label selector"),
        ([{"url": "json://127.0.0.1", "on": ["waiting"]}], "require each other"),
        ([{"url": "json://127.0.0.1", "on": ["waiting"], "waitLimit": "soon"}], "positive duration"),
        ([{"url": "json://127.0.0.1", "on": ["finding"], "owners": ["a"]}], "cannot be combined"),
        ([{"url": f"json://127.0.0.1/{path}", "name": "a"} for path in "xy"], "two routes named"),
        ([{"url": f"mailto://:{URL_SECRET}@127.0.0.1?from=a@b.org&to=c@b.org,d@b.org"}], "has 2 targets"),
        ([{"url": f"json://[{URL_SECRET}"}], "not a valid Apprise URL"),
        ([], "has no route"),
    ],
)
def test_invalid_routes_are_rejected_without_showing_a_url(monkeypatch, capsys, routes, expected_error):
    monkeypatch.setenv("KUEUEUI_NOTIFY", routes if isinstance(routes, str) else json.dumps(routes))
    assert main(["notify-test"]) == 2
    error_text = capsys.readouterr().err
    assert expected_error in error_text and URL_SECRET not in error_text


def test_test_command_reports_each_destination(monkeypatch, capsys, webhook, mail_server):
    with WebhookReceiver() as stopped:
        routes = [{"url": webhook.url, "name": "ops"}, {"url": stopped.url}]
    routes.append({"url": f"{mail_server.url}&to=ops@example.org"})
    monkeypatch.setenv("KUEUEUI_NOTIFY", json.dumps(routes))
    monkeypatch.setenv("KUEUEUI_MAIL_URL", f"{mail_server.url}&to=x@example.org&bcc=y@example.org")
    assert main(["notify-test"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "ops: sent",
        "route 2 (json): failed: the connection failed",
        "route 3 (mailto): sent",
    ]
    assert main(["notify-test", "--route", "ops"]) == main(["notify-test", "--to", "a+b@example.org"]) == 0
    assert main(["notify-test", "--to", "a@example.org,b@example.org"]) == 2
    assert len(webhook.messages) == 2
    assert [recipients for recipients, _ in mail_server.mails] == [["ops@example.org"], ["a+b@example.org"]]
