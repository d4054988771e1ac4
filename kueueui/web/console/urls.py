"""The URL patterns of the admin console."""

from django.urls import path

from kueueui.web.console import actions, audit, overview, runs

urlpatterns = [
    path("", overview.show_overview, name="console"),
    path("actions/<slug:name>/", actions.show_action, name="console-action"),
    path("runs/<uuid:run_id>/", runs.show_run, name="console-run"),
    path("runs/<uuid:run_id>/cancel/", runs.cancel_unsent_writes, name="console-run-cancel"),
    path("audit/", audit.list_audit_entries, name="console-audit"),
]
