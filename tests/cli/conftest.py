"""Fixtures that run the CLI in the test process."""

import json
from typing import NamedTuple

import pytest

from kueueui.cli.main import main
from kueueui.cluster.client import get_shared_client


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def jobs(self):
        return json.loads(self.out)["jobs"]

    @property
    def verdicts(self):
        """Each job's state, cause codes, position and quota, without message text."""
        return {
            (job["kind"], job["namespace"], job["name"]): (
                job["state"],
                [cause["code"] for cause in job["causes"]],
                job["position"],
                job["quota"],
            )
            for job in self.jobs
        }


@pytest.fixture
def run_cli(capsys):
    """A function that runs one command, and asserts that its output does not contain the secret canary."""

    def run_command(*arguments, entry_point=main):
        status = entry_point([str(argument) for argument in arguments])
        get_shared_client.cache_clear()  # closes its connections, as the end of the process would
        result = CommandResult(status, *capsys.readouterr())
        assert "canary-do-not-store" not in result.out + result.err
        return result

    return run_command
