"""The Action subclasses, one per module. `action_request.ACTIONS` registers those that users can request."""
