"""Runs every stage of validation on one manifest."""

from collections.abc import Iterator
from itertools import islice

from kueueui.cluster.validation.fields import Json, Violation, remove_nulls
from kueueui.cluster.validation.kubernetes_rules import validate_kubernetes_rules
from kueueui.cluster.validation.queue_rules import validate_queue_rules
from kueueui.cluster.validation.schema_validator import validate_schema
from kueueui.cluster.validation.webhook_rules import validate_webhook_rules

MAX_VIOLATIONS = 10  # of each stage


def validate_manifest(manifest: Json) -> list[Violation]:
    manifest = remove_nulls({key: value for key, value in manifest.items() if key != "status"})

    def take_first(violations: Iterator[Violation]) -> list[Violation]:
        return list(islice(violations, MAX_VIOLATIONS))

    # The rules rely on the types that the schema guarantees.
    return take_first(validate_schema(manifest)) or [
        *take_first(validate_kubernetes_rules(manifest)),
        *take_first(validate_queue_rules(manifest)),
        *take_first(validate_webhook_rules(manifest)),
    ]
