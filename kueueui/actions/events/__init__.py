"""Kubernetes Warning events that show in `kubectl describe` why a job is blocked. See docs/notifications.md."""
