"""Real servers on loopback, for the tests and the benchmark. conftest.py turns them into fixtures."""

from tests.harness.cluster import ApiError, Cluster, build_rbac_rule, make_unique_name
from tests.harness.crds import build_crd
from tests.harness.dashboard import Dashboard, run_kueueui
from tests.harness.environment import NEW_RELEASE, OLD_RELEASE, OPERATOR_TOKEN, ROOT, build_product_environment
from tests.harness.kueue import KueueCluster
from tests.harness.loading import get_recording_path, load_objects, read_items
from tests.harness.processes import Process, find_free_port, find_program, wait_until
from tests.harness.stores import PostgreSQL, Redis

__all__ = [
    "NEW_RELEASE",
    "OLD_RELEASE",
    "OPERATOR_TOKEN",
    "ROOT",
    "ApiError",
    "Cluster",
    "Dashboard",
    "KueueCluster",
    "PostgreSQL",
    "Process",
    "Redis",
    "build_crd",
    "build_product_environment",
    "build_rbac_rule",
    "find_free_port",
    "find_program",
    "get_recording_path",
    "load_objects",
    "make_unique_name",
    "read_items",
    "run_kueueui",
    "wait_until",
]
