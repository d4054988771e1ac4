"""Exceptions for actions that are refused or fail."""


class ActionError(Exception):
    """Base class, raised directly for a conflict with the target's state.

    The message is shown to the actor and stored in the audit log. `status` and `code` are those of the REST error.
    """

    status, code = 409, "conflict"
    result = "refused"  # stored as AuditEntry.result

    def __init__(self, message: str, command: str = "") -> None:
        super().__init__(message)
        self.command = command  # the kubectl command for the actor to run instead


class InvalidParameters(ActionError):
    status, code = 400, "bad_request"


class Forbidden(ActionError):
    status, code = 403, "forbidden"


class CannotImpersonate(ActionError):
    """The dashboard cannot send a write as the actor, so admission control would not evaluate it for them."""

    status, code = 403, "cannot_impersonate"
    default_message = (
        "The dashboard may not impersonate you and has no valid token of yours, so it cannot write as you. "
        "Sign in with a Kubernetes token, or run the command yourself."
    )


class StalePlan(ActionError):
    """The target is not in the state that the preview showed, or that the request was submitted in."""

    status, code = 409, "stale_plan"


class ReadOnly(ActionError):
    status, code = 403, "read_only"


class NotFound(ActionError):
    status, code = 404, "not_found"


class ClusterFailure(ActionError):
    """The action was authorized, but the request to the API server failed."""

    status, code = 502, "cluster_failed"
    result = "failed"


class TransientFailure(ClusterFailure):
    """A retryable failure. The write may already have been applied."""


def build_error(code: str, message: str, command: str) -> ActionError:
    """Rebuild the exception from an audit entry's `code`, `message` and `command`."""
    error_class = next((subclass for subclass in ActionError.__subclasses__() if subclass.code == code), ActionError)
    return error_class(message, command)
