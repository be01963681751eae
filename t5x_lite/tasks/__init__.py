"""One module a task: which examples, model, loss and metrics."""

import importlib
import os
import sys

from t5x_lite.errors import UserError
from t5x_lite.tasks.task import Task

__all__ = ["BUILT_IN", "Task", "find"]

BUILT_IN = {
    "translation": "t5x_lite.tasks.translation:Translation",
    "masked_lm": "t5x_lite.tasks.masked_lm:MaskedLm",
    "classification": "t5x_lite.tasks.classification:Classification",
}


def find(name: str) -> type[Task]:
    """The class of a task. `module:object` is also looked for in the current folder."""
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if name not in BUILT_IN and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        task = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the task {name!r}: {error}") from None
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"The task {name!r} must be a subclass of t5x_lite.tasks.Task.")
    return task
