"""An index whose columns depend on the database."""

from collections.abc import Sequence
from typing import Any, override

from django.db import models


class SqliteCoveringIndex(models.Index):
    """An index that on SQLite also covers `sqlite_fields`. PostgreSQL would reject the entry of a long value."""

    def __init__(self, *, fields: Sequence[str], name: str, sqlite_fields: Sequence[str]) -> None:
        super().__init__(fields=fields, name=name)
        self.sqlite_fields = list(sqlite_fields)

    @override
    def deconstruct(self) -> Any:
        path, arguments, options = super().deconstruct()
        return path, arguments, options | {"sqlite_fields": self.sqlite_fields}

    @override
    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **options: Any) -> Any:
        extra_fields = self.sqlite_fields if schema_editor.connection.vendor == "sqlite" else []
        index = models.Index(fields=list(dict.fromkeys([*self.fields, *extra_fields])), name=self.name)
        return index.create_sql(model, schema_editor, using, **options)
