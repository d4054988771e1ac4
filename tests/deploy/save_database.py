"""Save a SQLite database of the current format version as test data: `python -m tests.deploy.save_database`.

Run it when a new format version is released. It does not overwrite an existing file.
"""

import gzip
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from kueueui.records.base import STORAGE_FORMAT_VERSION
from tests.deploy.history_scenario import create_job_history
from tests.harness import OPERATOR_TOKEN, Cluster, Dashboard


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, Cluster(Path(directory, "cluster")) as cluster:
        cluster.load_recording("defaults")
        dashboard = Dashboard("--kubeconfig", cluster.write_kubeconfig(), home=Path(directory)).wait_until_ready()
        dashboard.get(f"/?token={OPERATOR_TOKEN}", token=None)
        create_job_history(cluster, dashboard, cluster.create_namespace("archive"))
        dashboard.stop(signal.SIGTERM)
        with closing(sqlite3.connect(next(dashboard.data_dir.glob("*.sqlite3")))) as database:
            statements = "\n".join(database.iterdump())
    output_directory = Path(__file__).parent / "formats" / str(STORAGE_FORMAT_VERSION)
    output_directory.mkdir(exist_ok=True)
    with (output_directory / "sqlite.sql.gz").open("xb") as file:
        file.write(gzip.compress(statements.encode(), mtime=0))


if __name__ == "__main__":
    main()
