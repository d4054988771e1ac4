"""Topology-aware scheduling, as in Kueue's `pkg/cache/scheduler/tas_*.go`."""
