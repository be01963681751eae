"""Writes the files of a submission to the GLUE leaderboard."""

import logging
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from t5x_lite import config as configs
from t5x_lite.api.model import Model
from t5x_lite.api.opening import Overrides, open_model
from t5x_lite.api.predict import answers
from t5x_lite.artifact import Artifact
from t5x_lite.data import glue
from t5x_lite.data.columns import Column, WholeRow, pick
from t5x_lite.data.schema import LabelEncoder, Schema
from t5x_lite.errors import UserError
from t5x_lite.io import files
from t5x_lite.io.sources import sources
from t5x_lite.io.sources.sources import Source

log = logging.getLogger(__name__)
_INDEX = Column(("index", "idx", "id"), "the file's header", required=False)


def _spelling(artifact: Artifact, task: glue.GlueTask) -> Callable[[Any], str]:
    """Returns a function that spells a model's answer as GLUE's own files do."""
    schema = Schema.from_config(artifact.config)
    labels = schema.class_names(artifact.labels)
    if len(labels) != len(task.labels) or artifact.config.task != "classification":
        raise UserError(f"{artifact.name} has no head for this GLUE task. Fine-tune it first.")
    if not labels:  # The leaderboard refuses a similarity outside its scale.
        return lambda answer: f"{min(max(answer['score'], 0), 5):.3f}"
    number = LabelEncoder(schema, labels)
    written = {
        labels[int(number(artifact.name, name))]: str(at) if task.numeric else name
        for at, name in enumerate(task.labels)
    }
    return lambda answer: written[answer["label"]]


def _index(row: WholeRow, place: int) -> int:
    """Returns a row's index column, since TFDS shuffles its test sets, or else its position."""
    _, (index,) = pick(row.where, dict(zip(row.names, row.cells, strict=False)), [_INDEX])
    if index is not None and not index.isdecimal():
        raise UserError(f"{row.where}: the index {index[:40]!r} is not a whole number.")
    return place if index is None else int(index)


def _file(name: str, model: Model, source: Source, spell: Callable[[Any], str]) -> str:
    rows = source.whole_rows(list(model.task.instance_columns().values()), Counter())
    found = answers(model, (row for row in rows if row.values is not None), blank_too=True)
    lines = sorted((_index(row, at), spell(answer)) for at, (row, answer) in enumerate(found))
    if [index for index, _ in lines] != list(range(wanted := glue.TEST_SETS[name].rows)):
        raise UserError(
            f"{source.spec} has {len(lines):,} rows, but {name}.tsv needs those numbered 0 to "
            f"{wanted - 1:,}, once each. Use GLUE's own test set."
        )
    return "index\tprediction\n" + "".join(f"{index}\t{label}\n" for index, label in lines)


def _open(
    model: str, checkpoint: str | None, overrides: Overrides, trust_task: bool
) -> tuple[str, Artifact]:
    """Opens `MODEL` or `TASK=MODEL`, and returns its GLUE task's name with the model."""
    changes, (name, equals, path) = dict(configs.as_mapping(overrides)), model.partition("=")
    if equals and glue.canonical(name) in glue.TASKS:
        model, changes["data.glue_task"] = path, name
    # The test sets have GLUE's columns, whatever the model was trained on.
    changes |= {"data.text_column": "", "data.text_pair_column": "", "data.format": ""}
    changes.setdefault("data.overlong", "cut")  # As in the published experiments.
    artifact = open_model(model, checkpoint, changes, trust_task)
    task = Schema.from_config(artifact.config).glue_task
    if task is None:
        raise UserError(f"Which GLUE task is {model} for? Write it as, for one, cola={model}")
    return next(name for name, each in glue.TASKS.items() if each is task), artifact


def submit(
    models: Sequence[files.PathLike],
    output: files.PathLike,
    data: files.PathLike | None = None,
    checkpoint: str | None = None,
    overrides: Overrides = (),
    trust_task: bool = False,
) -> list[str]:
    """Writes each model's files into a folder, or a `.zip`, and returns their names.

    `data` is GLUE's own folder. Without it, the test sets come from TFDS.
    """
    jobs: dict[str, tuple[Artifact, Callable[[Any], str], dict[str, Source]]] = {}
    for model in models:  # Everything is checked before any model runs.
        task, artifact = _open(str(model), checkpoint, overrides, trust_task)
        if task in jobs:
            raise UserError(f"Both {jobs[task][0].name} and {artifact.name} are for {task}.")
        specs = {
            name: str(files.path(data) / test.file) if data else test.tfds
            for name, test in glue.TEST_SETS.items()
            if test.task == task
        }
        if absent := [spec for spec in specs.values() if data and not files.find(spec)]:
            raise UserError(f"No such file: {absent[0]}. Without --data, TFDS gives the test sets.")
        sets = {name: sources.of(artifact.config, spec)[0][0] for name, spec in specs.items()}
        jobs[task] = artifact, _spelling(artifact, glue.TASKS[task]), sets
    is_zip = files.suffix(str(output)) == "zip"
    tests = {name: source for *_, sets in jobs.values() for name, source in sets.items()}
    read = [file for source in tests.values() for group in source.groups for file in group]
    for file in [output] if is_zip else [files.path(output) / f"{name}.tsv" for name in tests]:
        files.check_output(file, read, [artifact.name for artifact, *_ in jobs.values()])
    contents = {}
    for artifact, spell, sets in jobs.values():
        loaded = Model(artifact)
        for name, source in sets.items():
            log.info("Predicting %s with %s", source.spec, artifact.name)
            contents[f"{name}.tsv"] = _file(name, loaded, source, spell)
    if is_zip:
        with files.replacing(output) as out, zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as box:
            for name, content in contents.items():
                box.writestr(name, content)
    else:
        for name, content in contents.items():
            files.write(files.path(output) / name, content)
    if missing := [name for name in glue.TEST_SETS if f"{name}.tsv" not in contents]:
        log.warning("The leaderboard takes a zip of all 11 files. Not here: %s", ", ".join(missing))
    return list(contents)
