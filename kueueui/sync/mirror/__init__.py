"""The mirror step, which copies the cluster into the database: one reader thread per watch, and one writer."""

from kueueui.sync.mirror.batch_writer import run_mirror_step

__all__ = ["run_mirror_step"]
