"""Keeps the best checkpoint, and stops a run early."""

import logging
from collections.abc import Sequence

from t5x_lite import config as configs
from t5x_lite.inference.runner import Params, Runner
from t5x_lite.io import files
from t5x_lite.runs import scoring
from t5x_lite.runs.storage.metric_log import MetricLog
from t5x_lite.runs.storage.saver import Saver
from t5x_lite.runtime import hosts
from t5x_lite.tasks.examples import EvalSet
from t5x_lite.tasks.masked_lm.examples import EVAL_RATE
from t5x_lite.tasks.task import Task

log = logging.getLogger(__name__)


def _conditions(task: Task, eval_sets: Sequence[EvalSet]) -> str:
    """Hashes what must be equal for two scores to be compared: the sets and the decoding."""
    contents = sorted([data.content, *scoring.fingerprints([data]).values()] for data in eval_sets)
    settings = {
        key: value
        for key, value in configs.flatten(task.config).items()
        if key.startswith(("decode.", "eval."))
        and key not in ("eval.batch_size", "eval.checkpoint")
    }
    mlm = task.config.mlm
    if mlm.rate != EVAL_RATE or mlm.max_predictions:  # Format 3 masked its eval sets by these.
        settings["masked"] = EVAL_RATE
    return files.fingerprint(contents, settings)


class BestCheckpoint:
    """Tracks which of a run's evaluations was the best.

    Its state is `best.json` and the log's evaluations, so a resumed run decides alike.
    """

    def __init__(
        self, task: Task, eval_sets: Sequence[EvalSet], saver: Saver, metric_log: MetricLog
    ) -> None:
        self._task, self._sets, self._saver, self._log = task, eval_sets, saver, metric_log
        self._metric, self._conditions = scoring.best_metric(task), _conditions(task, eval_sets)

    def consider(self, step: int, scores: scoring.Results) -> None:
        if best := scoring.new_best(self._task, step, scores, self._saver.best, self._conditions):
            self._saver.mark_best(best)
        elif self._saver.best is None:
            log.warning("Step %d has no finite %s, so it cannot be the best.", step, self._metric)

    def rescore_if_stale(self, runner: Runner, abstract: Params) -> None:
        """Scores the kept checkpoints again if the best is gone or its conditions have changed."""
        saver, best = self._saver, None
        stands = saver.best and saver.best.get("criterion") == [self._metric, self._conditions]
        if stands or not (self._sets and (saver.best or self._log.scored_steps)):
            return
        log.info("No checkpoint is known as the best on these eval sets: scoring %s", saver.steps)
        for step in saver.steps:
            found = scoring.score(self._task, runner, saver.weights_at(step, abstract), self._sets)
            scores = scoring.results(found)
            best = scoring.new_best(self._task, step, scores, best, self._conditions) or best
        if best:  # Evaluations under the old conditions do not count towards the patience.
            saver.mark_best(best | {"patient_from": saver.steps[-1]})
            log.info("The best is step %d, with %s %.4g", best["step"], self._metric, best["value"])

    def should_stop_early(self) -> bool:
        """Tells whether `train.patience` evaluations have brought no new best."""
        patience, best = self._task.config.train.patience, self._saver.best
        if not (patience and best):
            return False
        since = best.get("patient_from", best["step"])
        waited = sum(step > since for step in self._log.scored_steps)
        if over := hosts.exchange(waited >= patience)[0]:
            log.info(
                "Stopping early at step %d: %d evaluation(s) have not beaten step %d's %s of %.4g. "
                "A larger train.patience goes on.",
                *(self._log.scored_steps[-1], waited, best["step"], self._metric, best["value"]),
            )
        return over
