"""Parses the arguments of `explain` into a job selector, and matches it against diagnoses."""

import argparse
from dataclasses import dataclass
from typing import Self

from kueueui.cli.errors import EXIT_NOT_FOUND, CommandError
from kueueui.cluster import kinds
from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.rules.local_queue import UNINHERITED_LABEL_MESSAGE
from kueueui.diagnosis.selector_parser import parse_selector
from kueueui.formatting import pluralize_noun
from kueueui.records.base import Record, Selector
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Job
from kueueui.records.snapshot import Snapshot
from kueueui.scheduler.label_matching import find_unmet_requirements, is_object_name

STUCK_STATES = ("blocked", "waiting")


@dataclass(frozen=True)
class JobSelector:
    namespace: str | None  # None selects all namespaces
    kind: kinds.Kind | None
    name: str
    label_selector: Selector
    all_states: bool  # if false, only STUCK_STATES are selected; always true when `name` is set

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace, default_namespace: str | None) -> Self:
        """Parse kubectl's forms: "NAME", "KIND/NAME", "KIND NAME", or a plural kind alone."""
        kind, name = _parse_kind_and_name(arguments.job)
        namespace = None if arguments.all_namespaces else arguments.namespace or default_namespace
        for value in (name, namespace):
            if value and not is_object_name(value):
                raise CommandError(f'"{value}" is not a name that Kubernetes allows.')
        try:
            label_selector = parse_selector(arguments.selector)
        except ValueError as error:
            raise CommandError(str(error)) from None
        return cls(namespace, kind, name, label_selector, all_states=arguments.all or bool(name))

    @property
    def namespace_phrase(self) -> str:
        return f'in the namespace "{self.namespace}"' if self.namespace else "in any namespace"

    def matches_state(self, state: str) -> bool:
        return self.all_states or state in STUCK_STATES

    def select_keys(self, snapshot: Snapshot, engine: Engine) -> set[str]:
        """Return the keys of the diagnoses that match the namespace, kind, name and label selector."""
        diagnoses = engine.diagnoses
        if self.name:
            keys = self._resolve_name(snapshot, engine)
        else:
            keys = {key for key, diagnosis in diagnoses.items() if self._matches_namespace_and_kind(diagnosis)}
        if not self.label_selector:
            return keys
        return {key for key in keys if not find_unmet_requirements(self.label_selector, diagnoses[key].labels)}

    def build_not_found_error(self, known_names: list[str], unread_reasons: dict[str, str]) -> CommandError:
        """Build the error for a `name` without a match, suggesting the closest of `known_names`."""
        kind = self.kind.name if self.kind else "Job"
        description = f'{kind if self.kind else "job"} named "{self.name}" {self.namespace_phrase}'
        if kind in unread_reasons:
            reason = f"{pluralize_noun(kind)} are unknown ({unread_reasons[kind]})"
            return CommandError(f"Cannot tell whether there is a {description}: {reason}.")
        close_match = find_close_match(self.name, known_names)
        suggestion = f' Did you mean "{close_match}"?' if close_match else ""
        return CommandError(f"There is no {description}.{suggestion}", EXIT_NOT_FOUND)

    def _matches_namespace_and_kind(self, item: Record | JobDiagnosis) -> bool:
        return self.namespace in (None, item.namespace) and (not self.kind or self.kind.name == item.kind)

    def _matches_name(self, item: Record | JobDiagnosis) -> bool:
        return item.name == self.name and self._matches_namespace_and_kind(item)

    def _resolve_name(self, snapshot: Snapshot, engine: Engine) -> set[str]:
        """Resolve `name` to diagnosis keys: a Pod or Workload to its job, and a parent object to its child jobs."""
        diagnoses = engine.diagnoses
        records = [
            record
            for record in snapshot.records
            if self._matches_name(record) and _is_selectable(kinds.find_kind(record.api_version, record.kind))
        ]
        keys = {key for record in records if (key := engine.find_key(record.uid))}
        keys.update(key for key, diagnosis in diagnoses.items() if self._matches_name(diagnosis))
        for record in records:
            if isinstance(record, Job) and record.is_parent:
                keys.update(key for key, diagnosis in diagnoses.items() if _is_parent_of(record, diagnosis))
        if keys:
            return keys
        if records:
            record = records[0]
            is_parent = isinstance(record, Job) and record.is_parent
            reason = "has made nothing that Kueue manages" if is_parent else "names no queue"
            message = f'The {record.kind} "{record.name}" {reason}, so Kueue is not holding it back.'
            if isinstance(record, Job) and record.uninherited_queue:
                message += f" {UNINHERITED_LABEL_MESSAGE}"
            raise CommandError(message, EXIT_NOT_FOUND)
        names = [diagnosis.name for diagnosis in diagnoses.values() if self._matches_namespace_and_kind(diagnosis)]
        raise self.build_not_found_error(names, snapshot.coverage.unread)


def _parse_kind_and_name(job_arguments: list[str]) -> tuple[kinds.Kind | None, str]:
    *kind_names, name = "/".join(job_arguments).split("/")
    if len(kind_names) > 1:
        raise CommandError("Specify one job, as NAME or KIND/NAME.")
    if kind_names:
        kind_name = kind_names[0]
    elif (kind := kinds.resolve_kind_name(name)) and name == kind.plural:
        kind_name, name = name, ""
    else:
        return None, name
    kind = kinds.resolve_kind_name(kind_name)
    if not _is_selectable(kind):
        job_kinds = ", ".join(known.name.lower() for known in kinds.get_all_kinds() if known.is_job)
        raise CommandError(f'"{kind_name}" is not a kind of job. The kinds are {job_kinds} and workload.')
    return kind, name


def _is_selectable(kind: kinds.Kind | None) -> bool:
    return kind is not None and (kind.is_job or kind.name == "Workload")


def _is_parent_of(parent: Job, diagnosis: JobDiagnosis) -> bool:
    """Return whether `parent` controls the diagnosed job, directly or through an intermediate object."""
    if diagnosis.namespace != parent.namespace:
        return False
    controller_kind, _, controller_name = diagnosis.controller.partition("/")
    if (controller_kind, controller_name) == (parent.kind, parent.name):
        return True
    if not controller_kind or controller_kind != kinds.get_kind(parent.kind).intermediate_kind:
        return False
    # A LeaderWorkerSet's leader StatefulSet has the parent's name. Other intermediate objects add a suffix.
    is_leader = controller_kind == "StatefulSet" and controller_name == parent.name
    return is_leader or controller_name.rpartition("-")[0] == parent.name
