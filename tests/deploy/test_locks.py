import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PROJECT["project"]["dependencies"]


@pytest.mark.parametrize(
    ("lock", "dependencies"),
    [
        ("requirements.lock", DEPENDENCIES),
        ("requirements-dev.lock", DEPENDENCIES + PROJECT["dependency-groups"]["dev"]),
    ],
)
def test_the_lock_has_only_versions_and_meets_the_requirements(lock, dependencies):
    lines = (ROOT / lock).read_text().splitlines()
    pinned = dict(re.fullmatch(r"([\w-]+)==([\w.]+)(?: ; .+)?", line).groups() for line in lines)
    for requirement in map(Requirement, dependencies):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier
