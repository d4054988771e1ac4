"""Writes the verdict tables and defines their storage formats.

Nothing here is filtered by tenant. Code that serves a user reads through `kueueui.verdicts.queries`.
"""
