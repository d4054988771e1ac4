"""The allowlist: the fields of Kubernetes objects that kueueui reads. The job kinds' structs are in `integrations`.

Decoding skips every undeclared field, and the few declared fields that can contain a secret are redacted during
decoding. Any record or snapshot built from these structs is therefore safe to store.
"""
