"""Helpers that store a small cluster, and that extract text and links from a page."""

import html
import re

from django.utils.html import strip_tags

from kueueui.records.snapshot import Coverage, Snapshot
from tests import builders
from tests.stored import store_snapshot

TEAM_TENANTS = {"team": "Namespace.None.team"}
OTHER_TENANT_OBJECTS = (
    builders.build_object("Namespace", "secret-team"),
    builders.build_local_queue(namespace="secret-team"),
)


def store_objects(*objects, **coverage):
    records = [record for record in builders.build_records(*objects) if record.kind not in coverage.get("unread", ())]
    return store_snapshot(Snapshot(records, builders.NOW, Coverage(**coverage)))


def build_job_with_missing_class(name, priority_class="low", **options):
    """Build a Job whose WorkloadPriorityClass does not exist."""
    return builders.build_job(name, labels={builders.KUEUE_PREFIX + "priority-class": priority_class}, **options)


def get_page_text(response, status=200):
    assert response.status_code == status
    return re.sub(r"\s+", " ", html.unescape(strip_tags(response.text.partition("<main")[2].replace("<", " <"))))


def get_links(response):
    return [html.unescape(href) for href in re.findall(r'href="([^"]*)"', response.text)]


def get_linked_job_names(response):
    """Return the names of the jobs that the page links to, in document order."""
    matches = (re.fullmatch(r"/jobs/[^/?]+/[^/]+/([^/]+)/(\?uid=.*)?", href) for href in get_links(response))
    return [match[1] for match in matches if match]
