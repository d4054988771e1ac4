"""Routes through a real dashboard and API server, with the dashboard killed in the middle."""

import json

from tests.harness import wait_until
from tests.harness.receivers import URL_SECRET, WebhookReceiver
from tests.mirror.traffic import Tenant


def test_kill_loses_nothing_and_repeats_only_the_message_in_flight(cluster, serve, webhook, mail_server):
    tenant = Tenant(cluster)
    tenant.create_job("old", "absent")
    with WebhookReceiver() as hung, WebhookReceiver() as failing:
        hung.is_responding.clear()
        failing.status = 500
        urls = {"hung": hung.url, "failing": failing.url, "ok": webhook.url, "mail": f"{mail_server.url}&to=a@b.org"}
        routes = [{"name": name, "url": url, "namespaces": [tenant.name]} for name, url in urls.items()]
        env = {"KUEUEUI_NOTIFY": json.dumps(routes), "KUEUEUI_NAMESPACES": tenant.name, "KUEUEUI_LEASE_SECONDS": 3}
        dashboard = serve("--kubeconfig", cluster.write_kubeconfig(), "--read-only", env=env)
        for index in range(20):
            tenant.create_job(f"tune-{index}", "urgnet")
        wait_until(lambda: webhook.messages and hung.requests and mail_server.mails, timeout=30)
        wait_until(lambda: dashboard.get("/status/").text.count("Working") == 2)
        wait_until(lambda: "HTTP status 500" in dashboard.get("/status/").text)
        status_page = dashboard.get("/status/").text

        dashboard.stop()
        hung.is_responding.set()
        failing.status = 200
        tenant.create_job("during-downtime", "other")
        dashboard.start()
        wait_until(lambda: len(failing.messages) == len(webhook.messages) == len(mail_server.mails) == 2, timeout=60)
        wait_until(lambda: hung.titles[-1] == webhook.titles[-1])

    first, second = webhook.titles
    assert first.startswith(f"20 jobs in {tenant.name} are blocked") and "during-downtime" in second
    assert failing.titles == [mail["Subject"] for _, mail in mail_server.mails] == [first, second]
    assert hung.titles[-3:] == [first, first, second] and set(hung.titles[:-1]) == {first}
    link = webhook.messages[0]["message"].splitlines()[-1]
    assert "20 jobs blocked" in dashboard.get(link.removeprefix(dashboard.url)).text
    stored_bytes = b"".join(file.read_bytes() for file in dashboard.data_dir.glob("*.sqlite3*"))
    assert URL_SECRET not in status_page + dashboard.log + stored_bytes.decode(errors="ignore")
    assert "Failed to send" not in dashboard.log  # Apprise's own log
