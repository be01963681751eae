"""Refusing or naming the keys that were set, and that this run does not read."""

import fnmatch
import logging
from collections.abc import Iterable, Mapping

from t5x_lite import config as configs
from t5x_lite.config.keys.key import NEW_MODEL, NEW_VOCAB, TASK
from t5x_lite.config.shape import DECODER, ENCODER
from t5x_lite.errors import UserError
from t5x_lite.runs.task_trainer import optimizer_options
from t5x_lite.tasks.task import Task
from t5x_lite.training import optimizers

log = logging.getLogger(__name__)
_BATCH_KEYS = ("train.batch_size", "train.batch_tokens")


def _is_read(task: Task, name: str) -> bool:
    if name in _BATCH_KEYS:
        return task.batch_by_examples == (name == "train.batch_size")
    return task.reads is None or any(fnmatch.fnmatch(name, pattern) for pattern in task.reads)


def _idle_teacher_keys(task: Task) -> dict[str, str]:
    """Returns the keys of distillation and back-translation that have no effect, and why."""
    config, found = task.config, dict[str, str]()
    if "embedding" in config:
        found["distill.temperature"] = "vectors have no temperature"
    if not task.source_task(config):
        names = ["distill.targets", "distill.beam_size", "distill.prefix"]
        found |= dict.fromkeys(names, "the teacher does not translate")
    elif config.distill.weight == 0:
        found["distill.temperature"] = "distill.weight is 0"
    if config.task == "classification" and not task.model.labels:
        found["distill.temperature"] = "scores have no temperature"
    for group, model in [("distill", "teacher"), ("back_translation", "model")]:
        if not config[group][model]:
            read = ("weight", "temperature") if config.data.probability_columns else ()
            read = read if group == "distill" else ()
            names = [f"{group}.{x}" for x in config[group] if x not in (model, *read)]
            found |= dict.fromkeys(names, f"{group}.{model} is empty")
    return found


def reasons(task: Task) -> dict[str, str]:
    """The keys that have no effect on a run, and why."""
    config, found = task.config, _idle_teacher_keys(task)
    for name, key in configs.keys_of(config).items():
        if key.when == TASK and not _is_read(task, name):
            found[name] = f"not read by the task {config.task}"
            if key.instead and _is_read(task, key.instead):
                found[name] += f"; set {key.instead} instead"
        elif key.when == NEW_MODEL and config.init_from:
            found[name] = "the model's shape comes from init_from"
        elif key.when == NEW_VOCAB and (config.init_from or config.vocab.path):
            found[name] = "no vocabulary is trained when init_from or vocab.path gives one"
    for name in optimizers.unused_keys(optimizer_options(config)):
        found[name] = f"{config.optimizer.name} is not given it; see optimizer.options"
    if task.shape.kind == ENCODER:
        found["model.decoder_layers"] = "an encoder has no decoder; set model.layers instead"
    if task.shape.kind == DECODER:
        found["model.decoder_layers"] = "the model has only one stack; set model.layers instead"
    if config.optimizer.name != "muon":
        found["optimizer.muon_stacks"] = "it is for optimizer.name=muon"
    if config.optimizer.schedule != "wsd":
        found["optimizer.decay_steps"] = "it is for optimizer.schedule=wsd"
    if task.options.dtype == "bfloat16":
        found["train.bfloat16_products"] = "the whole model computes in bfloat16"
    if config.train.bfloat16_products:
        found["train.tf32"] = "train.bfloat16_products rounds further"
    if not config.lora.rank:
        found |= dict.fromkeys(("lora.alpha", "lora.targets"), "lora.rank is 0")
    if not (task.options.dropout or task.options.attention_dropout):
        found |= dict.fromkeys(("train.r_drop", "model.attention_dropout"), "model.dropout is 0")
    if config.init_from and task.shape.architecture != config.model.architecture:
        found["model.architecture"] = f"init_from is a {task.shape.architecture} model"
    return found


def _is_met_anyway(task: Task, name: str) -> bool:
    """Whether the run is as the user asked, although it does not read this key."""
    config, (group, _, field) = task.config, name.partition(".")
    key = configs.keys_of(config)[name]
    if key.when == NEW_MODEL:
        return config[name] in (None, getattr(task.shape, field, None))
    if name == "vocab.size":
        return config[name] == task.vocab.size
    if name in _BATCH_KEYS:  # A script for several tasks may give both.
        return set(_BATCH_KEYS) <= configs.overrides_of(config)
    # An encoder decodes nothing, and `model.dropout=0` is meant to turn every dropout off.
    return not config[name] or group == "decode" or name == "model.attention_dropout"


def _listed(names: Iterable[str], why: Mapping[str, str]) -> list[str]:
    by_reason = dict[str, list[str]]()
    for name in names:
        by_reason.setdefault(why[name], []).append(name)
    return [f"{', '.join(each)}: {reason}." for reason, each in by_reason.items()]


def check(task: Task, resumes: bool) -> None:
    """Refuses an override that a new run would not honour, and warns of other unread keys.

    Those are a recipe's own, which an override has made idle, and those of a run that has begun.
    """
    why, chosen = reasons(task), configs.chosen(task.config)
    idle, asked = [name for name in why if name in chosen], configs.overrides_of(task.config)
    unmet = [x for x in idle if x in asked and not resumes and not _is_met_anyway(task, x)]
    if unmet:
        problems = "".join(f"  {line}\n" for line in _listed(unmet, why))
        raise UserError(
            f"These keys would have no effect:\n{problems}Change them or leave them out."
        )
    for line in _listed(idle, why):
        log.warning("Ignoring %s", line)


def check_trained_model(
    stored: configs.Config, config: configs.Config, changed: Iterable[str]
) -> None:
    """Refuses overrides that would need another shape or other weights than a stored model has."""
    keys = configs.keys_of(config)

    def is_fixed(name: str) -> bool:
        shapes = name in keys and keys[name].when in (NEW_MODEL, NEW_VOCAB)
        own = name.startswith("model.") and name not in configs.KEYS  # A family's.
        return (
            shapes or own or name.startswith(("optimizer.", "lora.", "train.ema", "train.freeze"))
        )

    before, after = configs.flatten(stored), configs.flatten(config)
    if names := [x for x in filter(is_fixed, changed) if before.get(x) != after.get(x)]:
        raise UserError(
            f"{', '.join(names)} cannot change a model that is already trained. Leave that out, or "
            "train another model."
        )
