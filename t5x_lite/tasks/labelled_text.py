"""Reading classification data: which columns, which labels, and a label's number."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from t5x_lite.artifacts.artifact import numbered_labels
from t5x_lite.config import Config
from t5x_lite.data import glue
from t5x_lite.data.sources import Source
from t5x_lite.data.tables import Column, fold
from t5x_lite.errors import UserError

_MOST_LABELS = 10_000


class Labelled(NamedTuple):
    where: str
    text: str
    text_pair: str | None
    label: str | None


def glue_task(config: Config) -> glue.GlueTask | None:
    """The task that `data.glue_task` names, or else a `tfds:glue/...` source."""
    data = config.data
    implied = re.search(r"tfds:glue/(\w+)", f"{data.train},{data.eval},{data.test}")
    name = glue.canonical(data.glue_task or (implied[1] if implied else ""))
    if name and name not in glue.TASKS:
        raise UserError(f"No GLUE task {name!r}. Choose from {', '.join(glue.TASKS)}.")
    return glue.TASKS.get(name)


def read(
    config: Config, source: Source, counts: Counter[str], training: bool
) -> Iterator[Labelled]:
    """Only training data must have labels."""
    task = glue_task(config)
    usual = task or glue.GlueTask(("text",), ("text_pair",), ("label",), ())

    def column(role: str, required: bool) -> Column:
        name = config.data[f"{role}_column"]
        return Column((name,) if name else getattr(usual, role), f"data.{role}_column", required)

    pairs = bool(config.data.text_pair_column or (task and task.text_pair))
    columns = [column("text", True), column("text_pair", pairs), column("label", training)]
    for where, (text, pair, label) in source.rows(columns, counts, usual.headerless):
        if task and label == "-":  # MNLI's mark for a pair on which its annotators did not agree.
            counts["dropped: no gold label"] += 1
        elif training and not label:
            raise UserError(f"{where}: the label is empty.")
        else:
            yield Labelled(where, text or "", pair, label or None)


def _scan(config: Config, sources: Sequence[Source]) -> tuple[str, ...]:
    found: dict[str, str] = {}
    for source in sources:
        if source.is_tfrecord:
            raise UserError("Records hold label numbers: name them in order with data.labels.")
        for where, _, _, label in read(config, source, Counter(), training=True):
            found.setdefault(fold(label), label or "")
            if len(found) > _MOST_LABELS:
                raise UserError(
                    f"{where}: more than {_MOST_LABELS:,} different labels. Check "
                    "data.label_column; for scores, set data.regression."
                )
    # 2 before 10, so that numbered labels are their own indices.
    order = sorted(found, key=lambda key: (len(key) if key.isdigit() else math.inf, key))
    return tuple(found[key] for key in order)


def find_labels(
    config: Config, known: tuple[str, ...], sources: Sequence[Source] | None
) -> tuple[str, ...]:
    """None for regression. Where `known` has the same names, its order is kept, for its head."""
    task = glue_task(config)
    if config.data.regression or (task and not task.labels):
        return ()
    labels = tuple(filter(None, map(str.strip, config.data.labels.split(","))))
    labels = labels or (task.labels if task else ())
    if not labels and sources is None:
        return known or numbered_labels(2)
    labels = labels or _scan(config, sources or ()) or known
    if known and set(map(fold, labels)) <= set(map(fold, known)):
        return known
    if len(set(map(fold, labels))) < max(len(labels), 2):
        raise UserError(
            f"A classifier needs two or more different labels, not {list(labels)}. "
            "Name them with data.labels."
        )
    return labels


class LabelNumbers:
    """A label as the model sees it: its index, or its value for regression. NaN for none."""

    def __init__(self, config: Config, labels: Sequence[str]) -> None:
        self._labels = labels
        self._indices = {fold(label): index for index, label in enumerate(labels)}
        task = glue_task(config)
        # What the numbers in GLUE's files, and in records, count.
        self.numbered = [name.strip() for name in config.data.labels.split(",") if name.strip()]
        self.numbered = self.numbered or list(task.labels if task else labels)
        if task and task.numeric and len(self.numbered) == len(task.labels):
            numbers = {str(at): self._indices[fold(name)] for at, name in enumerate(self.numbered)}
            names = {name: numbers[str(at)] for at, name in enumerate(task.labels)}
            self._indices = numbers | names | self._indices

    def __call__(self, where: str, label: str | None) -> float:
        if label is None:
            return math.nan
        if not self._labels:
            return _score(where, label)
        if fold(label) not in self._indices:
            raise UserError(
                f"{where}: unknown label {label[:60]!r}. The labels are "
                f"{', '.join(self._labels[:20])}; data.labels sets them."
            )
        return self._indices[fold(label)]


def _score(where: str, text: str) -> float:
    """A comma is a decimal mark: scores have no thousands separators."""
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e18:
        raise UserError(f"{where}: the score {text[:60]!r} is not a number.")
    return value
