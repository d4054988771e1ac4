"""Builders for a ConfigMap that was edited after Kueue's leader acquired its Lease."""

from tests.builders import build_config, build_object, format_time_ago

CONFIGURATION_FIELDS = {"f:data": {"f:controller_manager_config.yaml": {}}}


def build_edited_config(*entries, **settings):
    """Each of `entries` is the age and the fields of a manager. By default, the configuration was edited 300 s ago."""
    config = build_config(age=7200, **settings)
    config["metadata"]["managedFields"] = [
        {"manager": f"manager-{age}", "time": format_time_ago(age), "fieldsV1": fields}
        for age, fields in entries or [(300, CONFIGURATION_FIELDS)]
    ]
    return config


def build_lease(acquired_age=3600, renewed_age=1, holder="kueue-controller-manager-a"):
    spec = {"acquireTime": format_time_ago(acquired_age), "renewTime": format_time_ago(renewed_age)}
    spec["holderIdentity"] = f"{holder}_5c1d7e02"
    return build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec=spec)
