"""Runs the scheduler on a copy of the cluster state. Pure: no database, network or clock access."""
