"""Start-time estimates for pending jobs. docs/estimates.md describes the method."""
