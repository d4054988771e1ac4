"""Every read of the stored verdicts on behalf of a user.

A function that returns tenant data takes a required `Scope`. A returned queryset is already restricted to that scope,
and callers may filter it further. import-linter forbids `web`, `api` and `actions` to import the models or the store.
"""
