"""What stands for a `Runner` in an export that another library runs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class ExportRunner:
    """It needs no devices and compiles nothing."""

    rows: int  # In a batch.
    poll: Callable[[], Any] = lambda: None  # Called before each batch; it may raise to stop.

    def warm_up(self, work: Callable[[], Any]) -> None:
        work()
