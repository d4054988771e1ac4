"""Follows a sweep from "Notify me" to its browser notification and mail, with OIDC and real access reviews."""

import re

from playwright.sync_api import expect

from tests.accounts.oidc_provider import CLIENT_ID, CLIENT_SECRET, OidcProvider
from tests.browser.helpers import find_page_violations
from tests.harness import build_rbac_rule, wait_until
from tests.harness.receivers import MailServer
from tests.mirror.traffic import Tenant, build_true_conditions

ACCOUNTS = {name: {"email": f"{name}@example.org", "email_verified": True} for name in ("alice", "bob")}
# Headless Chromium has no notification centre, so the page's notifications are recorded instead.
RECORD_NOTIFICATIONS = """
window.Notification = class extends EventTarget {
  static get permission() { return localStorage.permission ?? "default"; }
  static async requestPermission() { return (localStorage.permission = "granted"); }
  constructor(title, options) { super(); (window.shown ??= []).push(Object.assign(this, { title }, options)); }
};
"""


def test_sweep_is_followed_from_notify_me_to_its_message(cluster, serve, new_context, tmp_path):
    tenant = Tenant(cluster)
    read_rule = build_rbac_rule("list", "workloads", "kueue.x-k8s.io")
    bindings = {name: cluster.grant_rules(f"{name}@example.org", read_rule, namespace=tenant.name) for name in ACCOUNTS}
    workloads = []
    for index in range(3):
        job = cluster.patch(tenant.create_job(f"tune-{index}"), {"metadata": {"labels": {"user": "alice"}}})
        workloads.append(tenant.create_workload(job))

    with OidcProvider(tmp_path, ACCOUNTS) as provider, MailServer() as mail_server:
        oidc = {"ISSUER": provider.issuer, "CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}
        env = {f"KUEUEUI_OIDC_{name}": value for name, value in (oidc | {"USERNAME_CLAIM": "email"}).items()}
        env |= {"REQUESTS_CA_BUNDLE": provider.certificate, "KUEUEUI_MAIL_URL": mail_server.url}
        dashboard = serve("--kubeconfig", cluster.write_kubeconfig(), "--read-only", "-n", tenant.name, env=env)

        def follow_sweep(account, section_id):
            context = new_context(ignore_https_errors=True)
            context.add_init_script(RECORD_NOTIFICATIONS)
            page = context.new_page()
            page.goto(dashboard.url)
            page.get_by_role("link", name="Sign in with single sign-on").click()
            page.get_by_role("link", name=account).click()
            page.locator(section_id).get_by_role("link", name="tune", exact=True).click()
            page.get_by_role("button", name="Notify me").click()
            expect(page.get_by_role("button", name="Stop notifying me")).to_be_visible()
            return page

        follow_sweep("bob", "#stuck").close()
        cluster.delete(bindings["bob"])
        page = follow_sweep("alice", "#own-jobs")
        tenant.admit_workload(workloads[0])
        cluster.set_status(
            workloads[0], {"conditions": build_true_conditions("QuotaReserved", "Admitted", "PodsReady")}
        )
        cluster.patch(job | {"metadata": job["metadata"] | {"name": "tune-0"}}, {"spec": {"suspend": False}})

        title = f"Sweep {tenant.name}/tune has begun"
        # This work overlaps with the message's delay and with the browser's polling interval.
        signed_out_page = new_context().new_page()
        wait_until(lambda: re.search(r'Working</span></td>\s*<td class="number">0<', dashboard.get("/status/").text))
        [(recipients, mail)] = mail_server.mails
        assert (recipients, mail["Subject"]) == (["alice@example.org"], title)
        signed_out_page.goto(mail.get_content().split()[-1])
        assert not find_page_violations(signed_out_page)

        assert wait_until(lambda: page.evaluate("window.shown?.map((each) => each.title)"), interval=0.3) == [title]
        with page.context.expect_page() as popup:
            page.evaluate("shown[0].dispatchEvent(new Event('click'))")
        inbox = popup.value
        expect(inbox.locator("#inbox")).to_contain_text("Of 3 jobs: 1 running and 2 waiting.")
        assert not find_page_violations(inbox)
        inbox.get_by_role("link", name=title).click()
        expect(inbox).to_have_url(page.url)

        signed_out_page.get_by_role("button", name="Stop these messages").click()
        expect(signed_out_page.get_by_role("heading", name="These messages have stopped")).to_be_visible()
        page.reload()
        expect(page.get_by_role("button", name="Notify me")).to_be_visible()
