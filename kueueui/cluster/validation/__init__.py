"""Finds what the API server or Kueue's webhooks would reject in a manifest, without a cluster.

A message names fields, and never quotes a value, which may be a secret.
"""
