"""Messages about jobs, for the operator's routes and for subscribers.

stored verdicts -> events -> collector -> Notice -> composer -> Message -> outbox -> Apprise, or a browser's poll
"""
