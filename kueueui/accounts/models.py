from django.db import models


class FailedAttempt(models.Model):
    """A failed token authentication, stored so that all web processes share one rate limit."""

    address = models.TextField()
    digest = models.TextField()
    at = models.FloatField(db_index=True)

    class Meta:
        # A client that retries one expired token counts as one attempt.
        constraints = [models.UniqueConstraint(fields=["address", "digest"], name="one_attempt_per_token")]
