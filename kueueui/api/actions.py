"""Endpoints that run the console's actions and return their outcomes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import msgspec
from django.http import HttpRequest

from kueueui.accounts.permissions import get_actor, get_scope
from kueueui.actions.action_request import ACTIONS, ActionRequest, JobGroup
from kueueui.actions.base import Action
from kueueui.actions.exceptions import ActionError, InvalidParameters
from kueueui.actions.models import Run
from kueueui.actions.parameters import convert_parameters
from kueueui.actions.preview import Preview, build_preview
from kueueui.actions.requester import get_requester
from kueueui.actions.results import RunOutcome, build_outcome, find_run, wait_for_outcome
from kueueui.actions.submission import cancel_run, record_rejection, submit_action
from kueueui.api.errors import ApiError, build_not_found_error
from kueueui.api.router import ApiRouter
from kueueui.formatting import format_list, join_sentences

router = ApiRouter(tags=["Actions"])

MAX_BODY_BYTES = 2 * 2**20  # a plan has about 27 bytes per object
MIRROR_TIMEOUT_SECONDS = 1.5


class _Options(msgspec.Struct):
    dry_run: bool = False
    group: JobGroup | None = None
    plan: str | None = None


@contextmanager
def _translate_action_errors() -> Iterator[None]:
    try:
        yield
    except ActionError as error:
        message = join_sentences(str(error), error.command and f"Command: {error.command}")
        raise ApiError(error.status, error.code, message) from None


def _handle_request(request: HttpRequest, action: type[Action], dry_run: bool) -> Preview | RunOutcome:
    requester, scope = get_requester(request), get_scope(request)
    if len(request.body) > MAX_BODY_BYTES:
        raise ApiError(413, "too_large", f"The request body exceeds the limit of {MAX_BODY_BYTES:,} bytes.")
    with _translate_action_errors():
        try:
            body = msgspec.json.decode(request.body, type=dict[str, Any])
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            raise InvalidParameters("The body must be a JSON object of the action's parameters.") from None
        parameters = {key: value for key, value in body.items() if key not in _Options.__struct_fields__}
        try:
            options = convert_parameters(body, _Options)
        except InvalidParameters as error:
            if not dry_run and not body.get("dry_run"):
                record_rejection(requester.actor, scope, ActionRequest(action, parameters), error)
            raise
        action_request = ActionRequest(action, parameters, options.group, plan=options.plan)
        if dry_run or options.dry_run:
            return build_preview(requester, scope, action_request)
        run = submit_action(requester, scope, action_request)
        return wait_for_outcome(scope, requester.actor, run, MIRROR_TIMEOUT_SECONDS)


def _build_body_type(action: type[Action]) -> type[msgspec.Struct]:
    """Build the request body's type for the OpenAPI document. Target parameters are optional, given a `group`."""
    fields = [
        (field.name, field.type, msgspec.UNSET)
        if field.name in action.target_parameters
        else (field.name, field.type, field.default)
        for field in (*msgspec.structs.fields(action), *msgspec.structs.fields(_Options))
    ]
    return msgspec.defstruct(action.__name__, fields, kw_only=True, forbid_unknown_fields=True)


def _register_action(action: type[Action]) -> None:
    def run_action(request: HttpRequest, dry_run: bool = False) -> Preview | RunOutcome:
        return _handle_request(request, action, dry_run)

    run_action.__name__ = action.slug.replace("-", "_")
    target_names = format_list(f"`{name}`" for name in action.target_parameters)
    run_action.__doc__ = (
        f"{action.title}\n\n{action.__doc__} Give {target_names}, or a `group` of jobs. With `dry_run`, in the "
        "body or the query, the response is a preview and nothing is written. Pass a preview's `plan` to apply only "
        "what it showed."
    )
    errors = [403, 404, 409, 413, 502]
    router.register_endpoint(
        "POST", f"/actions/{action.slug}", Preview | RunOutcome, body=_build_body_type(action), errors=errors
    )(run_action)


for action_type in ACTIONS.values():
    _register_action(action_type)


@router.register_endpoint("GET", "/actions/runs/{run_id}", RunOutcome, errors=[404])
def get_run(request: HttpRequest, run_id: UUID) -> RunOutcome:
    """An action's progress and outcome

    Visible to the actor and to callers with cluster-wide access.
    """
    return build_outcome(get_scope(request), get_actor(request), _get_visible_run(request, run_id))


@router.register_endpoint("POST", "/actions/runs/{run_id}/cancel", RunOutcome, errors=[403, 404])
def cancel_unsent_writes(request: HttpRequest, run_id: UUID) -> RunOutcome:
    """Cancel an action's retries and unsent writes

    Writes that were already applied are not undone.
    """
    run = _get_visible_run(request, run_id)
    with _translate_action_errors():
        cancel_run(get_actor(request), run)
    return build_outcome(get_scope(request), get_actor(request), run)


def _get_visible_run(request: HttpRequest, run_id: UUID) -> Run:
    if run := find_run(get_scope(request), get_actor(request), run_id):
        return run
    raise build_not_found_error("run")
