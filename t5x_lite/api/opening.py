"""Opens a MODEL under its overrides, alone or in an ensemble."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_lite import config as configs
from t5x_lite import parts, tasks
from t5x_lite.api import languages
from t5x_lite.artifact import Artifact
from t5x_lite.errors import UserError
from t5x_lite.inference.decode_options import (
    with_replacements_unset,
)
from t5x_lite.inference.ensemble import Ensemble
from t5x_lite.inference.runner import Params
from t5x_lite.io import files
from t5x_lite.runs import loading, unused
from t5x_lite.runs.data import vocabulary
from t5x_lite.tasks.task import Task
from t5x_lite.tasks.translation import Translation
from t5x_lite.text import kinds
from t5x_lite.training import parameters

Overrides = Iterable[str] | Mapping[str, Any]
# The keys that can change a stored model's vocabulary, and the values that leave it alone.
_VOCAB_KEYS = {
    "vocab.path": "",
    "vocab.add_words": "",
    "vocab.add_languages": "",
    "vocab.add_characters": False,
    "vocab.lowercase": None,
    "vocab.strip_accents": None,
}


def open_model(
    model: files.PathLike, checkpoint: str | None, overrides: Overrides, trust_task: bool
) -> Artifact:
    """Opens a MODEL and overrides its config. Its files alone never make us import a module."""
    if checkpoint is not None:
        configs.override(configs.defaults(), {"eval.checkpoint": checkpoint})
    changes = configs.as_mapping(overrides)
    found = loading.read(model, checkpoint or changes.get("eval.checkpoint"))
    stored, found.config = (
        found.config,
        configs.override(found.config, with_replacements_unset(changes)),
    )
    data = found.config.data
    languages.check_prefix_language(stored, data.target_lang, data.source_prefix)
    # A model that is only run never imports its optimiser.
    check_trust(found.config, trust_task, model, but=[*changes, "optimizer.name"])
    if (family := found.shape.architecture) != changes.get("model.architecture"):
        check_trust({"model.architecture": family}, trust_task, model)
    unused.check_trained_model(stored, found.config, changes)
    asked = {key: changes[key] for key in _VOCAB_KEYS if key in changes}
    return _with_changed_vocab(found, asked) if asked else found


def _with_changed_vocab(model: Artifact, changes: Mapping[str, Any]) -> Artifact:
    """Gives a vocabulary to a model that has none, as t5x's checkpoints do, or mends its casing."""
    # What the run itself set is already part of the vocabulary that it stored.
    vocab = vocabulary.for_run(configs.override(model.config, {**_VOCAB_KEYS, **changes}), model)
    if vocab and vocab.size > model.shape.vocab_size:
        raise UserError(
            f"With {', '.join(changes)} the vocabulary has {vocab.size} ids, but {model.name} has "
            f"learnt {model.shape.vocab_size}. To add tokens, train with it as init_from."
        )
    return dataclasses.replace(model, read_vocab=lambda: vocab)


def check_trust(
    task: str | configs.Config, trusted: bool, model: files.PathLike, but: Collection[str] = ()
) -> None:
    """Refuses a task, or any part of a config `but` these keys, that is someone else's code."""
    named = {"task": task} if isinstance(task, str) else configs.flatten(task)
    for key in parts.KEYS:
        if parts.is_outside(named.get(key, "")) and key not in but and not trusted:
            raise UserError(
                f"{model} needs the {key} {named[key]!r}, and importing that runs its code. If "
                "you trust it, add --trust-task (trust_task=True in Python)."
            )


def for_prediction(model: Artifact) -> configs.Config:
    """Returns the config, in which a run from before `decode.trained_on` is like a new one.

    Such a run trains and scores as it began, with each text in one piece. But its predictions
    must lose nothing, so its config has to show whether it translates sentences.
    """
    config, data = model.config, model.config.data
    if config.decode.trained_on != kinds.UNRECORDED or not issubclass(
        tasks.find(config.task), Translation
    ):
        return config
    kind = kinds.of_older_run(
        model.shape.architecture,
        (data.source_lang, data.target_lang),
        data.source_prefix,
        data.max_length,
        summarises=config.eval.rouge or config.train.best_metric.startswith("rouge"),
    )
    overlong = "auto" if data.overlong == "unchecked" else data.overlong
    return configs.override(config, {"decode.trained_on": kind, "data.overlong": overlong})


def _check_member(first: Translation, other: Task) -> Translation:
    name, ours, theirs = other.model.name, first.config.data, other.config.data
    if not isinstance(other, Translation):
        raise UserError(f"{name} is a {other.config.task} model: only translators join ensembles.")
    if other.vocab.fingerprint() != first.vocab.fingerprint():
        raise UserError(
            f"{name} has another vocabulary than {first.model.name}. Train the members of an "
            "ensemble on the same data, or with the same vocab.path."
        )
    if len(prefixes := {ours.source_prefix, theirs.source_prefix}) > 1:
        raise UserError(
            f"An ensemble reads one input, but {first.model.name} and {name} expect the prefixes "
            f"{sorted(prefixes)}. Give all the same one with --config.data.source_prefix."
        )
    for key in ("source_lang", "target_lang"):
        if ours[key] and theirs[key] and ours[key] != theirs[key]:
            raise UserError(
                f"{name} has data.{key}={theirs[key]}, but {first.model.name} has {ours[key]}. If "
                f"both know the language that you want, name it with --config.data.{key}."
            )
    return other


def join_ensemble(
    task: Task,
    params: Params,
    mesh: Mesh,
    others: Sequence[files.PathLike],
    checkpoint: str | None = None,
    overrides: Overrides = (),
    trust_task: bool = False,
) -> tuple[Task, Params]:
    """Returns the task and the parameters of a model together with `others`, if there are any."""
    if not isinstance(others, list | tuple):
        raise UserError(f"The ensemble is a list of further models, not {others!r:.60}.")
    if not others:
        return task, params
    if not isinstance(task, Translation):
        raise UserError(f"This is a {task.config.task} model: only translators form ensembles.")
    changes = {**configs.as_mapping(overrides), "model.dtype": task.options.dtype}
    members, weights = [], [params]
    for name in others:
        model = open_model(name, checkpoint, changes, trust_task)
        if model.engine:
            raise model.refusal("join an ensemble")
        config = configs.load(model.config)
        member = tasks.find(config.task)(config, model, jax.default_backend())
        members.append(_check_member(task, member))
        weights.append(parameters.create(member, mesh, complete=True))
    return task.with_members(members), {Ensemble.name_of(at): x for at, x in enumerate(weights)}
