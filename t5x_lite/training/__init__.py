"""The training loop and what it keeps on disk. Nothing here names a task."""
