"""Tracks what the earlier manifests of a check add to the usage of each namespace's ResourceQuotas."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.rules.resource_quotas import compute_quota_usage, is_in_scope
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.records.cluster_config import ResourceQuota
from kueueui.records.pods import PodSpec

_ONE_OBJECT = 1000  # as a MilliQuantity


class QuotaLedger:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._added_usage: dict[str, Counter[str]] = defaultdict(Counter)  # by the quota's UID

    def list_quotas(self, namespace: str, counts_existing: bool = True) -> list[ResourceQuota]:
        """Return the quotas with the added usage in `used`, and with their status.used only if `counts_existing`."""
        quotas = []
        for quota in self._store.list_objects(ResourceQuota, namespace):
            used = self._added_usage[quota.uid] + Counter(dict(quota.used if counts_existing else ()))
            quotas.append(replace(quota, used=tuple(used.items())))
        return quotas

    def find_exhausted_quota(self, namespace: str, key: str, counts_existing: bool = True) -> ResourceQuota | None:
        """Return a quota that allows no further object under `key`, such as "count/jobs.batch"."""
        for quota in self.list_quotas(namespace, counts_existing):
            hard_limit = None if quota.scoped else dict(quota.hard).get(key)  # scopes select only pods and claims
            if hard_limit is not None and dict(quota.used).get(key, 0) + _ONE_OBJECT > hard_limit:
                return quota
        return None

    def add_object(self, namespace: str, key: str) -> None:
        for quota in self._store.list_objects(ResourceQuota, namespace):
            self._added_usage[quota.uid][key] += _ONE_OBJECT

    def add_pods(self, namespace: str, pod_counts: Sequence[tuple[PodSpec, int]]) -> tuple[int, ResourceQuota | None]:
        """Add as many of the pods as the quotas allow. Return their number, and a quota that rejects any others."""
        total_count, limiting_quota = 0, None
        for spec, pod_count in pod_counts:
            quotas = [quota for quota in self.list_quotas(namespace) if is_in_scope(self._store, spec, quota)]
            usage = compute_quota_usage(spec) if quotas else {}
            for quota in quotas:
                used = dict(quota.used)
                for key, hard_limit in quota.hard:
                    if usage.get(key) and (max_count := (hard_limit - used.get(key, 0)) // usage[key]) < pod_count:
                        pod_count, limiting_quota = max(0, max_count), quota
            for quota in quotas:
                self._added_usage[quota.uid].update({key: value * pod_count for key, value in usage.items()})
            total_count += pod_count
        return total_count, limiting_quota
