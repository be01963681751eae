"""Scores a run, or a recipe's starting weights, on its eval and test sets."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from t5x_lite import config as configs
from t5x_lite import tasks
from t5x_lite.api.engines import open_export
from t5x_lite.api.opening import Overrides, check_trust, join_ensemble, open_model
from t5x_lite.artifact import VOCAB_TABLES, Artifact
from t5x_lite.config.keys import KEYS
from t5x_lite.config.shape import ENCODER
from t5x_lite.errors import UserError
from t5x_lite.inference.runner import Runner
from t5x_lite.interop.ctranslate2 import generator
from t5x_lite.io import files
from t5x_lite.runs import scoring, setup
from t5x_lite.runs import workdir as workdirs
from t5x_lite.runs.data import datasets, overlap
from t5x_lite.runs.storage import native
from t5x_lite.runtime import devices, hosts, process
from t5x_lite.runtime.logs import show_logs
from t5x_lite.runtime.signals import StopRequest
from t5x_lite.tasks.examples import EvalSet
from t5x_lite.tasks.translation import Translation
from t5x_lite.training import parameters

log = logging.getLogger(__name__)


def _check_trained(task: tasks.Task) -> None:
    """Refuses a model with parts that were never trained, whose scores would be those of chance."""
    weights = task.model.preload()
    assert weights
    stored = {name: array.shape for name, array in weights.arrays.items()}
    fresh = {
        name.partition("/")[0]
        for name, wanted in flatten_dict(task.parameter_shapes, sep="/").items()
        if name not in stored or (stored[name] != wanted.shape and name not in VOCAB_TABLES)
    }
    if fresh:
        raise UserError(
            f"{task.config.init_from} has no weights for {' and '.join(sorted(fresh))} that fit "
            "this task and these labels, so the scores would be those of random weights. Fine-tune "
            "it with `train` first or, if it has such a head, match its labels with data.labels."
        )


def _default_run(config: configs.Config) -> str:
    """Returns the work directory that `train` uses for this recipe when it is given none."""
    workdir = str(workdirs.default(config))
    if native.read_record(files.path(workdir)) is None:
        raise UserError(
            f"There is only an untrained model to score: {workdir} holds no run. Name one with "
            "--workdir=DIR, or a trained model with --config.init_from=MODEL."
        )
    log.info("Scoring the run in %s", workdir)
    return workdir


def _open(
    workdir: files.PathLike,
    checkpoint: str | None,
    config: configs.Config | None,
    overrides: Overrides,
    trust_task: bool,
) -> Artifact:
    if config is None:
        return open_model(workdir, checkpoint, overrides, trust_task)
    checkpoint = checkpoint or configs.as_mapping(overrides).get("eval.checkpoint")
    model = open_model(workdir, checkpoint, (), trust_task=True)
    # What CTranslate2 imposed on an export must not pass for a generation config.
    searched = model.engine and model.shape.kind != ENCODER
    imposed = [f"decode.{key}" for key in generator.NEAREST] if searched else []
    unset = {key: KEYS[key].before for key in imposed}
    setup.inherit(config, configs.override(model.config, unset) if unset else model.config)
    for key in set(imposed) - configs.chosen(config):
        config.decode[key.removeprefix("decode.")] = model.config[key]
    if record := native.read_record(files.path(workdir)):
        workdirs.restore_grown(config, record)
        if not configs.is_set_by_user(config, "data.holdout_version"):  # The run's own split.
            config.data.holdout_version = model.config.data.holdout_version
    model.config = config  # So of the parts that its files name, only the family is imported.
    if (family := model.shape.architecture) != config.model.architecture:
        check_trust({"model.architecture": family}, trust_task, workdir)
    return model


def _cache_of(workdir: files.Path) -> str:
    """Returns a run's own `data.cache_dir`, which has its sets prepared, if it is usable here."""
    record = native.read_record(workdir)
    name = record["config"]["data"]["cache_dir"] if record else ""
    if not files.is_bucket(name):
        return name if name and os.access(files.path(name), os.W_OK) else ""
    try:
        return name if files.path(name).exists() else ""
    except Exception:  # The bucket may belong to someone else.
        return ""


def _sets(task: tasks.Task, workdir: files.PathLike | None = None) -> list[EvalSet]:
    trained_on = None if workdir is None else overlap.read(files.path(workdir))
    sets = [data for group in datasets.sets_to_score(task, None, trained_on) for data in group]
    if not sets:
        raise UserError("There is nothing to score. Give --config.data.test=SOURCE.")
    return sets


@devices.cpu_only()
def _evaluate_export(model: Artifact) -> scoring.Results:
    assert model.engine
    if (platform := model.config.hosts.platform) not in ("", "cpu"):
        raise model.refusal(f"run on hosts.platform={platform}")
    show_logs()
    runner: Any
    task, runner = open_export(model)
    sets = _sets(task)
    if isinstance(task, Translation):
        log.info("A CTranslate2 export gives no loss: only its translations are scored.")
    with StopRequest() as stop:
        runner.poll = stop.check
        evaluations = scoring.score(task, runner, {}, sets)
    folder = files.path(workdirs.default(task.config)) / "outputs" / model.engine.name.lower()
    scoring.save_outputs(task, evaluations, folder)
    return scoring.results(evaluations)


def evaluate(
    workdir: files.PathLike | None = None,
    checkpoint: str | None = None,
    config: configs.Config | str | None = None,
    overrides: Overrides = (),
    trust_task: bool = False,
    ensemble: Sequence[files.PathLike] = (),
) -> scoring.Results:
    """Scores the weights in `workdir`, with `config` if given and otherwise with the saved one.

    Without `workdir`, scores the `init_from` of `config`, or else the run in its default work
    directory. `ensemble` names further translators, whose probabilities are averaged in.
    """
    model, overrides, members = None, configs.as_mapping(overrides), list(map(str, ensemble))
    if config is not None:
        config = recipe = configs.load(config, overrides)
        if workdir is None and not recipe.init_from:
            workdir = _default_run(recipe)
    if workdir is not None:
        model = _open(workdir, checkpoint, config, overrides, trust_task)
        config = model.config = configs.load(model.config)  # With a trusted part's own keys.
    elif config is None or checkpoint:
        raise UserError("Give --workdir, to score a run, or --config without --checkpoint.")
    assert not isinstance(config, str)
    if model and model.engine:
        if ensemble:
            raise model.refusal("join an ensemble")
        return _evaluate_export(model)
    mesh = process.start(config)
    if model and workdir is not None:
        model.preload()  # Read now, since a run that is still training deletes old checkpoints.
        config.data.cache_dir = config.data.cache_dir or _cache_of(files.path(workdir))
    if model is None:  # Nothing is trained, so `init_from` keeps its own vocabulary.
        config.vocab.add_characters = False
    hosts.agree(workdirs.shared_settings(config))
    with hosts.leader_first():
        task = tasks.find(config.task)(
            config, model or setup.describe(config), jax.default_backend()
        )
        sets = _sets(task, workdir)
    version = task.model.version + (f"+{files.fingerprint(members)[:8]}" if members else "")
    hosts.agree(
        {
            "the checkpoint": task.model.version,
            "the ensemble": members,
            **scoring.fingerprints(sets),
        }
    )
    if model is None:
        _check_trained(task)
    params = parameters.create(task, mesh, complete=model is not None)
    task, params = join_ensemble(task, params, mesh, ensemble, checkpoint, overrides, trust_task)
    with StopRequest() as stop:
        runner = Runner(mesh, config.eval.batch_size, stop.check)
        evaluations = scoring.score(task, runner, params, sets)
    own = workdir is not None and version.startswith(("step", "avg"))
    folder = files.path(workdir if own else workdirs.default(config))  # type: ignore[arg-type]
    scoring.save_outputs(task, evaluations, folder / "outputs" / version)
    return scoring.results(evaluations)
