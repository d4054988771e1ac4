"""The URL patterns of the HTML pages."""

from django.urls import URLPattern, URLResolver, include, path

from kueueui.web.views import (
    alternatives,
    capacity,
    check,
    clusters,
    home,
    job_detail,
    job_list,
    node_map,
    notifications,
    priority_classes,
    queues,
    status,
    sweep,
    usage,
)

urlpatterns: list[URLPattern | URLResolver] = [
    path("", home.show_home, name="home"),
    path("jobs/", job_list.list_jobs, name="jobs"),
    path("jobs/<namespace>/sweep/", sweep.show_sweep, name="sweep"),
    path("jobs/<namespace>/<kind>/<name>/", job_detail.show_job, name="job"),
    path("jobs/<namespace>/<kind>/<name>/sooner/", alternatives.show_alternatives, name="job-alternatives"),
    path("jobs/<namespace>/<kind>/<name>/nodes/", node_map.show_closest_domain, name="job-nodes"),
    path("queues/", queues.list_queues, name="queues"),
    path("queues/<name>/", queues.show_cluster_queue, name="cluster-queue"),
    path("queues/<namespace>/<name>/", queues.show_local_queue, name="local-queue"),
    path("capacity/", capacity.show_capacity, name="capacity"),
    path("capacity/summary/", capacity.show_capacity_summary, name="capacity-summary"),
    path("capacity/nodes/<flavor_name>/", node_map.show_node_map, name="node-map"),
    path("usage/", usage.show_usage, name="usage"),
    path("check/", check.show_check, name="check"),
    path("classes/", priority_classes.list_priority_classes, name="classes"),
    path("clusters/", clusters.list_clusters, name="clusters"),
    path("console/", include("kueueui.web.console.urls")),
    path("notifications/", notifications.show_inbox, name="notifications"),
    path("notifications/subscribe/", notifications.create_subscription, name="subscribe"),
    path("notifications/unsubscribe/", notifications.delete_subscription, name="unsubscribe"),
    path("notifications/mail/", notifications.set_mail_preference, name="mail-preference"),
    path("notifications/claim/", notifications.claim_messages, name="claim-messages"),
    path("notifications/stop/<token>/", notifications.unsubscribe_by_token, name="unsubscribe-by-token"),
    path("status/", status.show_status, name="status"),
]
