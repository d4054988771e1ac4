"""The set of namespaces that a user may see, and the queryset that enforces it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from django.db import models


@dataclass(frozen=True)
class Scope:
    # Namespace name -> tenant id (the Namespace's UID, or its name if Namespaces cannot be read). None is cluster-wide.
    tenants: Mapping[str, str] | None

    @property
    def is_cluster_wide(self) -> bool:
        return self.tenants is None

    def can_see(self, namespace: str) -> bool:
        return self.tenants is None or namespace in self.tenants

    def can_see_tenant(self, tenant: str) -> bool:
        """Unlike `can_see`, this is false for the rows of a deleted namespace whose name was reused."""
        return self.tenant_ids is None or tenant in self.tenant_ids

    @cached_property
    def tenant_ids(self) -> frozenset[str] | None:
        return None if self.tenants is None else frozenset(self.tenants.values())


ALL_NAMESPACES = Scope(None)


class ScopedQuerySet[RowT: models.Model](models.QuerySet[RowT, Any]):
    """The queryset of every model with a `tenant` column.

    Rows are matched by Namespace UID, so a namespace that reuses a name cannot see its predecessor's rows.
    """

    def visible_to(self, scope: Scope) -> Self:
        return self.all() if scope.tenants is None else self.filter(tenant__in=list(scope.tenants.values()))
