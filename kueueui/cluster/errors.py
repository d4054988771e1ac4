"""Exceptions for failed cluster requests and invalid objects."""


class ClusterError(Exception):
    """Any failure to use the cluster. The message is one line, and is safe to show to users."""

    def __init__(self, message: str, status: int = 0, reason: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status; 0 if there was no response, so a write may or may not have been applied
        self.reason = reason  # the Kubernetes StatusReason, such as "AlreadyExists"
        self.retry_after = retry_after  # seconds

    @property
    def is_outage(self) -> bool:
        """Whether a failed request got no response, or one from an overloaded or failing server."""
        return self.status in (0, 429) or self.status >= 500


class InvalidFieldError(ValueError):
    """A field has the correct type but an invalid value. The message names the field, never the value."""
