"""The state of notifications. Times are the cluster's, in seconds since the epoch."""

from django.conf import settings
from django.db import models


class Destination(models.Model):
    """A route's URL, or a subscriber. Each has its own deduplication, message order and backoff."""

    key = models.TextField(primary_key=True)  # contains no URL and no user name
    since = models.FloatField(null=True)  # earlier events are not reported; null until the verdicts are current
    synced_at = models.FloatField(default=0)  # when `since` was set
    route_start_times = models.JSONField(default=dict)  # by `Route.fingerprint`; a route ignores earlier events
    failure_count = models.IntegerField(default=0)  # consecutive
    error = models.TextField(default="")  # of the latest attempt
    retry_at = models.FloatField(default=0)
    sent_at = models.FloatField(null=True)


class Subscriber(models.Model):
    destination = models.OneToOneField(Destination, models.CASCADE, primary_key=True, related_name="subscriber")
    actor = models.TextField()  # an Actor as JSON, as of the latest visit; mail is authorized with it
    visited_at = models.FloatField(default=0)
    is_reminded = models.BooleanField(default=False)  # has been asked by mail to sign in, since `visited_at`
    owner_names = models.JSONField(default=list)
    email = models.TextField(default="")  # verified by the OIDC provider
    is_mail_enabled = models.BooleanField(default=True)

    @property
    def can_receive_mail(self) -> bool:
        return bool(settings.KUEUEUI_MAIL_URL and self.email and self.is_mail_enabled)


class Subscription(models.Model):
    subscriber = models.ForeignKey(Subscriber, models.CASCADE, related_name="subscriptions")
    target = models.TextField()  # see `targets.py`
    title = models.TextField()
    path = models.TextField()
    created_at = models.FloatField()
    expires_at = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["subscriber", "target"], name="one_subscription_per_target")]


class Cancellation(models.Model):
    """A subscription that its subscriber has deleted. The row is carried over a restore."""

    subscriber_key = models.TextField()  # not a foreign key: a Subscriber without subscriptions is deleted
    target = models.TextField()
    cancelled_at = models.FloatField(db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["subscriber_key", "target"], name="one_cancellation_per_target")]


class Notice(models.Model):
    """One event for one destination. The row outlives its message, so that the event is not reported again."""

    destination = models.ForeignKey(Destination, models.CASCADE, related_name="notices", db_index=False)
    key = models.TextField()
    group = models.TextField()  # the notices of a group that are due together become one message
    job_id = models.BigIntegerField(null=True, db_index=True)  # null for a finding
    occurred_at = models.FloatField(db_index=True)  # the latest occurrence
    due_at = models.FloatField(null=True, db_index=True)  # null once it has been processed
    is_reported = models.BooleanField(default=False)  # a message covers it

    class Meta:
        indexes = [models.Index(fields=["destination", "group"], name="notice_groups")]
        constraints = [models.UniqueConstraint(fields=["destination", "key"], name="one_notice_per_key")]


class Message(models.Model):
    """An entry of the outbox and, for a subscriber, of the inbox. The text is not escaped."""

    destination = models.ForeignKey(Destination, models.CASCADE, related_name="messages")
    subscription = models.ForeignKey(Subscription, models.CASCADE, null=True, related_name="messages")
    namespace = models.TextField(default="")  # with `tenant`, what a subscriber must be allowed to see
    tenant = models.TextField(default="")
    title = models.TextField()
    body = models.TextField()
    path = models.TextField()  # relative to the dashboard's URL
    is_warning = models.BooleanField(default=False)
    created_at = models.FloatField()
    is_queued = models.BooleanField(default=True, db_index=True)  # still to be sent through Apprise
    attempt_count = models.IntegerField(default=0)
    is_unread = models.BooleanField(default=False)  # no browser has shown it yet
