"""The root URLconf."""

from django.urls import URLPattern, URLResolver, include, path

from kueueui.api.metrics import show_metrics

urlpatterns: list[URLPattern | URLResolver] = [
    path("", include("kueueui.mirror.probes")),
    path("", include("kueueui.accounts.urls")),
    path("metrics", show_metrics, name="metrics"),
    path("", include("kueueui.api.urls")),
    path("", include("kueueui.web.urls")),
]

handler400 = "kueueui.web.errors.handle_bad_request"
handler403 = "kueueui.web.errors.handle_forbidden"
handler404 = "kueueui.web.errors.handle_not_found"
handler500 = "kueueui.web.errors.handle_server_error"
