"""MultiKueue: a manager cluster reserves quota for a job, and one of several worker clusters runs it.

Each worker has its own Engine. `export` converts that engine's state to records, and the manager's engine consumes
them like any other record. A job therefore has one diagnosis, on the manager, which `dispatch` builds.
"""
