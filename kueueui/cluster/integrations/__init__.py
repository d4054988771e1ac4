"""The job frameworks. Each module holds one framework's kinds, allowlist structs and normalization.

Pod sets are derived as Kueue's integration of the same name derives them. CONTRIBUTING.md has the steps to add one.
Declare only fields that cannot hold a secret.
"""
