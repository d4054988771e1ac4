import pytest

from tests import builders
from tests.accounts.clients import create_operator_client
from tests.verdicts.lifecycle import MirroredCluster


@pytest.fixture
def mirror(db, time_machine):
    """The ClusterQueue "pool" has 8 CPU for the namespaces "team" and "rival", and can borrow 8 from "lender"."""
    return MirroredCluster(
        time_machine,
        builders.build_cluster_queue(cohortName="research"),
        builders.build_cluster_queue("lender", cohortName="research"),
        builders.build_object("Namespace", "rival"),
        builders.build_local_queue(namespace="rival"),
    )


@pytest.fixture
def operator(mirror):
    return create_operator_client()
