"""Any MODELs side by side on one set: their scores, their sizes on disk, and their speeds."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from t5x_lite import config as configs
from t5x_lite.api import compare
from t5x_lite.api.model import Model, load
from t5x_lite.api.opening import Overrides
from t5x_lite.api.predict import instance_of
from t5x_lite.artifact import Artifact
from t5x_lite.errors import UserError
from t5x_lite.io import files
from t5x_lite.io.sources.sources import Source
from t5x_lite.runs import comparison, scoring
from t5x_lite.runs.data import datasets
from t5x_lite.tasks.examples import EvalSet
from t5x_lite.tasks.translation import Translation
from t5x_lite.tasks.translation.examples import PairSet
from t5x_lite.tools.experiments import Run

log = logging.getLogger(__name__)
_TIMED = 1000  # The first examples of the set.


def size_on_disk(model: Artifact) -> int:
    """Returns the bytes of the weights and the vocabulary, without other checkpoints."""
    vocabulary = len(model.vocab.serialize()) if model.vocab else 0
    if model.engine:
        return vocabulary + sum(map(len, model.engine.read_files().values()))
    assert model.read_weights
    return vocabulary + sum(array.nbytes for array in model.read_weights().arrays.values())


def _words(instance: Any) -> int:
    texts = instance.values() if isinstance(instance, dict) else [instance]
    return sum(
        len(x.split() if isinstance(x, str) else x) for x in texts if isinstance(x, str | list)
    )


def words_a_second(model: Model, source: Source, data: EvalSet) -> float:
    """Times predictions from text to text, without loading or compiling. It counts input words."""
    task = model.task
    instances: list[Any]
    if isinstance(task, Translation) and isinstance(data, PairSet):
        instances = [pair.texts[0] for pair in data.texts[:_TIMED]]
    else:
        columns = task.instance_columns()
        rows = source.whole_rows(list(columns.values()), Counter(), task.headerless, task.readers)
        filled = (instance_of(row, columns) for row in rows if row.values)
        instances = list(itertools.islice(filled, min(_TIMED, len(data.store))))

    def seconds() -> float:
        began = time.perf_counter()
        if isinstance(data, PairSet) and task.vocab.language_tags:
            source, target = data.source_language, data.target_language
            model.translate(instances, data.prefix, source_lang=source, target_lang=target)
        elif isinstance(data, PairSet):
            model.translate(instances, data.prefix)
        else:
            model.predict(instances)
        return time.perf_counter() - began

    if not task.model.engine:
        seconds()  # This compiles.
    return sum(map(_words, instances)) / seconds()


def _measure(name: str, spec: str, model: Model) -> tuple[Run, dict[str, Any]]:
    task = model.task
    (sources,) = datasets.sources_of(type(task), model.config, spec)
    if len(sources) != 1:
        raise UserError(f"Models are compared on one set, and {spec!r} names {len(sources)}.")
    (source,) = sources
    data = task.eval_set(source)
    if not len(data.store):
        raise UserError(f"There is no example to score in {source.spec}.")
    data.content = source.fingerprint()
    log.info("Scoring and timing %s", name)
    evaluations = scoring.score(task, model.runner, model.params, [data])
    run = Run(name, results=scoring.results(evaluations), metric=scoring.best_metric(task))
    run.evidence = {data.name: comparison.evidence(task, data, evaluations[data.name])}
    run.directions = {metric: task.direction(metric) for metric in task.metrics}
    speed = words_a_second(model, source, data)
    return run, {"bytes": size_on_disk(task.model), "words_per_second": speed}


def compare_models(
    models: Sequence[files.PathLike],
    data: str,
    metric: str | None = None,
    overrides: Overrides = (),
    trust_task: bool = False,
) -> dict[str, Any]:
    """Runs each model on the SOURCE `data`. Returns `compare`'s report with sizes and speeds."""
    changes, runs, costs = configs.as_mapping(overrides), [], {}
    for name in dict.fromkeys(map(str, models)):
        run, costs[name] = _measure(name, data, load(name, None, changes, trust_task))
        runs.append(run)
    report = compare.report(runs, metric)
    for row in report["rows"]:
        row |= costs[row["tested_run"]]
    return report
