"""The step of one MultiKueue worker: it mirrors and diagnoses that cluster in memory, and publishes the result.

Only the diagnoses of dispatched copies, the worker's configuration and its status reach the database, as records in the
manager's mirror. The worker's own jobs are never stored, so no query can reveal them.
"""

from kueueui.sync.workers.step import run_worker_step

__all__ = ["run_worker_step"]
