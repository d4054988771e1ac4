"""Replays the recorded jobs of a period through the scheduler, under the present and a changed setup."""
