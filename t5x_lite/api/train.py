"""Training: from a config to a scored work directory."""

import dataclasses
import logging
from collections.abc import Sequence

import jax

from t5x_lite import config as configs
from t5x_lite import sharding, tasks
from t5x_lite.api import distillation
from t5x_lite.inference.runner import Runner
from t5x_lite.io import files
from t5x_lite.runs import comparison, loading, preflight, scoring, setup, unused
from t5x_lite.runs import workdir as workdirs
from t5x_lite.runs.data import datasets, lengths, overlap
from t5x_lite.runs.hooks import RunHooks
from t5x_lite.runs.storage import checkpoints, native
from t5x_lite.runs.storage.metric_log import Callback
from t5x_lite.runs.task_trainer import run_length
from t5x_lite.runtime import hosts, process
from t5x_lite.runtime.signals import StopRequest
from t5x_lite.training import loop, parameters

log = logging.getLogger(__name__)


def train(
    config: configs.Config | str,
    workdir: files.PathLike | None = None,
    callback: Callback | None = None,
    hooks: Sequence[loop.Hook] = (),
) -> scoring.Results:
    """Trains, or resumes, and returns the scores that it writes to `results.json`.

    `config` is a config, a recipe's name or a recipe's file. `callback` gets each line that is
    added to `metrics.jsonl`, as a dict, and on several hosts only in the first process. Each of
    `hooks` is called after every step, on every host, with that step's metrics and state.
    """
    config = configs.load(config)
    folder = files.path(workdir or workdirs.default(config))
    mesh = process.start(config, workdir=folder)
    shards, kind = sharding.row_shards(mesh), tasks.find(config.task)
    datasets.batch_rows(kind, config, shards)
    settings = workdirs.shared_settings(config)
    hosts.agree(settings)
    preflight.check_settings(config)

    with workdirs.claim(folder) as confirm:
        if hosts.count() > 1 and not config.data.cache_dir:
            config.data.cache_dir = str(folder / "cache")
        with hosts.leader_first():
            earlier, saved = workdirs.earlier_run(folder, config), checkpoints.steps(folder)
            config = workdirs.as_begun(config, earlier) if earlier else config
            if config.train.steps:  # Before the data, which may take an hour to prepare.
                preflight.check(config, config.train.steps, saved, evaluates=True)
        sources = distillation.training_sources(config)  # The hosts share the teacher's work.
        with hosts.leader_first():
            if earlier:
                model = dataclasses.replace(native.describe(folder, earlier), config=config)
            else:
                model = dataclasses.replace(setup.describe(config, sources=sources), holds_out=None)
            task = kind(config, model, jax.default_backend())
            unused.check(task, resumes=bool(earlier))
            scoring.best_metric(task)
            if earlier:
                tokenised = datasets.TokenisedSources(task, sources)
                grown = earlier.get("grown", {})
            else:
                task, tokenised, grown = lengths.fit(task, jax.default_backend(), shards, sources)
            model, data = task.model, datasets.TrainingData(task, tokenised)
            schedule = data.schedule(shards)
            eval_sets, test_sets = datasets.sets_to_score(task, data)
            grown = grown | task.settle(tokenised.sources, eval_sets + test_sets)
        prints = scoring.fingerprints(eval_sets + test_sets)
        hosts.agree({"the vocabulary and training data": data.key, **prints})
        steps = run_length(config, schedule)
        preflight.check(config, steps, saved, bool(eval_sets))
        trainer, taught_by = distillation.trainer(task, tokenised.sources, mesh, steps)
        confirm()
        workdirs.record(folder, model, data.contents + taught_by, earlier, grown)
        if hosts.is_leader():
            overlap.write(folder, tokenised.input_hashes)

        size = sum(leaf.size for leaf in jax.tree.leaves(parameters.abstract(task, mesh)))
        log.info(
            "Training %s parameters in %s on %d %s device(s), in %s",
            *(f"{size:,}", task.options.dtype, mesh.size, jax.default_backend(), folder),
        )
        counts = {"examples": len(data.store), **+data.store.counts}
        log.info("%s", scoring.summary("data.train", counts))
        for name, value in task.report(data.store).items():
            log.info("data.train, %s: %s", name, value)
        before = run_length(configs.from_dict(earlier["config"]), schedule) if earlier else None
        preflight.announce_length(steps, schedule.steps_per_epoch, before)
        if mixture := data.mixture(steps / schedule.steps_per_epoch):
            log.info("%s", scoring.summary("The mixture", mixture))
        preflight.announce_scoring(task, steps, eval_sets, test_sets)
        with StopRequest() as stop:
            runner = Runner(mesh, config.eval.batch_size, stop.check)
            run = RunHooks(trainer, schedule, steps, eval_sets, runner, folder, stop, confirm)
            with run:
                if (state := run.resume(callback)) is not None:
                    batches = run.batches(data.store, int(state.step))
                    loop.train(run.update, state, batches, steps, run.around(hooks))
                del state  # Scoring the stored weights needs the memory.
            evaluations = run.evaluations
            hosts.exchange()  # The leader has finished with the checkpoints.

            # The scores are those of the stored weights, read as eval.py reads them.
            final = loading.read(folder)
            task.model = dataclasses.replace(final, read_vocab=lambda: model.vocab)
            if final.version != f"step-{checkpoints.steps(folder)[-1]}":
                evaluations = {}
            if unscored := [each for each in eval_sets + test_sets if each.name not in evaluations]:
                params = parameters.create(task, mesh, complete=True)
                evaluations |= scoring.score(task, runner, params, unscored)
            confirm()
            scoring.save_outputs(task, evaluations, folder / "outputs" / final.version)
            if hosts.is_leader():
                if task.tuned:
                    log.info("Chosen on the eval set, and stored with the run: %s", task.tuned)
                    native.record_tuned(folder, task.tuned)
                files.write_json(folder / workdirs.RESULTS, scoring.results(evaluations))
                comparison.write(folder, task, eval_sets, test_sets, evaluations, settings)
            hosts.exchange()  # No host reports success before the results are written.
    if not evaluations:
        log.info("Trained, and scored nothing: there is no eval or test set.")
    return scoring.results(evaluations)
