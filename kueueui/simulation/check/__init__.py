"""The pre-submission check: predicts the verdicts of manifests that have not been applied."""
