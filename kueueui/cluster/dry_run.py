"""Validates manifests by a strict dry run, in which the API server runs its admission chain and stores nothing."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from kueueui.cluster.client import Client, Json
from kueueui.cluster.discovery import Resource
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.files.manifests import SourceObject, Validation, validate_offline
from kueueui.cluster.schema.redaction import find_sensitive_values, redact_message
from kueueui.cluster.validation.fields import Violation, get_field, parse_path

_QUERY = {"dryRun": "All", "fieldValidation": "Strict", "fieldManager": "kueueui"}
_THREAD_COUNT = 8
_SERVER_SET_METADATA = ("uid", "resourceVersion", "creationTimestamp", "managedFields", "ownerReferences", "generation")
_FIELD_PATH = re.compile(r"\b(?:spec|metadata)(?:\.\w+|\[[^\]\s]+\])+")
# Responses that say nothing about the manifest.
_INCONCLUSIVE_MESSAGE = re.compile(r'User "[^"]*" cannot |does not support dry run')
# The kinds whose objects admission reads. A dry run cannot see those that are only in the input.
_ADMISSION_INPUT_KINDS = {"Namespace", "LimitRange", "ResourceQuota", "PriorityClass", "RuntimeClass", "ConfigMap"}
_ADMISSION_INPUT_KINDS |= {"LocalQueue", "ClusterQueue", "ClusterTrainingRuntime", "TrainingRuntime"}


class DryRunValidator:
    """A Validator. An object for which the dry run is inconclusive is validated offline."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.failure_reasons: list[str] = []  # one for each object that was validated offline

    def __call__(self, sources: Sequence[SourceObject]) -> list[Validation]:
        inputs = [source for source in sources if source.kind.name in _ADMISSION_INPUT_KINDS]
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return list(pool.map(partial(self._validate_object, inputs), sources, validate_offline(sources)))

    def _validate_object(self, inputs: list[SourceObject], source: SourceObject, offline: Validation) -> Validation:
        record = source.record
        if record.terminating or record.kind == "ConfigMap" or not record.name:
            return offline
        manifest = _remove_server_fields(source.decode_manifest())
        try:
            stored = self._send_dry_run(source, manifest)
        except ClusterError as error:
            if error.status in (0, 401):
                raise
            if error.reason != "AlreadyExists":
                return self._convert_error(error, manifest, inputs if source.kind.is_job else [], offline)
            stored = None  # the name is checked last, so the job is valid
        # The server does not validate the pods that an operator will create.
        violations = [violation for violation in offline.violations if violation.source == "pod-creation"]
        # An applied queue is merged with the old one, and a Pod's defaults are those from before `inputs` are applied.
        if stored is None or not source.kind.is_job or (inputs and record.kind == "Pod"):
            return Validation(violations)
        stored["metadata"]["name"] = get_field(manifest, "metadata.name", "")
        return Validation(violations, msgspec.json.encode(stored))

    def _send_dry_run(self, source: SourceObject, manifest: Json) -> Json:
        """A job is judged as newly created. Any other object may update an existing one, as `kubectl apply` does."""
        resource, record = Resource(source.api_version, source.kind.plural), source.record
        if source.kind.is_job or record.kind == "Workload" or not get_field(manifest, "metadata.name"):
            return self._client.send_request("POST", resource.build_path(record.namespace), _QUERY, body=manifest)
        path, query = resource.build_path(record.namespace, record.name), _QUERY | {"force": "true"}
        return self._client.send_request(
            "PATCH", path, query, body=manifest, content_type="application/apply-patch+yaml"
        )

    def _convert_error(
        self, error: ClusterError, manifest: Json, inputs: list[SourceObject], offline: Validation
    ) -> Validation:
        message = redact_message(str(error), find_sensitive_values(manifest))
        if error.status == 404 and error.reason != "NotFound":
            return Validation([Violation(("apiVersion",), "is not served by the cluster for this kind")])
        if _INCONCLUSIVE_MESSAGE.search(message):
            reason = "you may not create it" if error.status == 403 else "a webhook does not support dry runs"
        elif error.status in (403, 404) and _names_any_object(message, inputs):
            reason = "it depends on objects that are not applied yet"
        elif error.is_outage and not offline.violations:
            reason = f"the API server failed: {message}"
        else:
            # An offline violation has an exact line, and often a suggestion.
            violations = [violation for violation in offline.violations if violation.source == "api-server"]
            field = _FIELD_PATH.search(message)
            path = parse_path(field[0]) if field else ()
            return Validation(violations or [Violation(path, message.rstrip("."), is_complete_message=True)])
        self.failure_reasons.append(reason)
        return offline


def _remove_server_fields(manifest: Json) -> Json:
    manifest.pop("status", None)
    if isinstance(metadata := manifest.get("metadata"), dict):
        manifest["metadata"] = {key: value for key, value in metadata.items() if key not in _SERVER_SET_METADATA}
    return manifest


def _names_any_object(message: str, sources: Sequence[SourceObject]) -> bool:
    return not set(re.findall(r"[\w.-]*\w", message)).isdisjoint(source.record.name for source in sources)
