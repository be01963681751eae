"""Extractive question answering: the answer is a span of the context, or there is none."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from t5x_lite.artifact import Artifact
from t5x_lite.config import Config, Key, assign, is_set_by_user
from t5x_lite.config.keys import TASK_DEFAULTS
from t5x_lite.config.keys.key import resumable
from t5x_lite.data.source import Source
from t5x_lite.data.store import Store
from t5x_lite.errors import UserError
from t5x_lite.tasks.encoder_task import EncoderTask
from t5x_lite.tasks.examples import EvalSet
from t5x_lite.tasks.question_answering import questions
from t5x_lite.tasks.question_answering.examples import NOT_IN_CONTEXT
from t5x_lite.tasks.question_answering.predictor import THRESHOLD, QuestionAnsweringPredictor


def _columns(config: Config) -> questions.ColumnNames:
    data = config.data
    return questions.ColumnNames(data.context_column, data.question_column, data.label_column)


def is_named_for_squad2(model: Artifact) -> bool:
    """A published model's files do not say what it was trained on, but its name often does."""
    return model.version == "initial" and bool(re.search(r"(?i)squad[-_]?v?2", model.name))


class QuestionAnswering(EncoderTask, QuestionAnsweringPredictor):
    heads = ("span",)
    reads = ("data.label_column",)
    keys = {
        "data.question_column": Key("question", "The column of questions."),
        "data.context_column": Key("context", "The column of the texts that hold the answers."),
        "qa.overlap": Key(128, "Tokens that neighbouring windows share, up to half.", low=0),
        "qa.max_question_length": Key(64, "A question's tokens, up to half a row.", low=1),
        "qa.max_answer_length": resumable(30, "The most tokens in a predicted answer.", low=1),
        THRESHOLD: resumable(
            float,
            "Give no answer if its logits beat the best span's by more than this. "
            "Default: what scores best on an eval set with unanswerable questions.",
        ),
        "qa.f1_unit": resumable(
            "auto",
            "What F1 counts. `auto` counts characters if most of a set's answers are in a script "
            "that is written without spaces, and otherwise words.",
            choices=("auto", "word", "character"),
        ),
    }
    defaults = TASK_DEFAULTS["classification"] | {
        "data.max_length": 384,
        "optimizer.learning_rate": 5e-5,
    }

    def __init__(self, config: Config, model: Artifact, platform: str) -> None:
        qa, self.columns = config.qa, _columns(config)
        self.overlap, self.max_question_length = qa.overlap, qa.max_question_length
        self.max_answer_length, self.f1_unit = qa.max_answer_length, qa.f1_unit
        self.given_threshold = qa.no_answer_threshold
        self.abstains = is_named_for_squad2(model)
        self._answer_length = 0
        self.prediction_columns += ("truncated",) * (config.data.overlong == "cut")
        super().__init__(config, model, platform)

    @classmethod
    def texts(cls, config: Config, source: Source) -> Iterable[str]:
        context = None
        for question in questions.read(_columns(config), source, Counter(), training=True):
            yield question.text
            if question.context != context:
                yield (context := question.context)

    def begin_training(self, store: Store) -> None:
        super().begin_training(store)
        config, counts = self.config, store.counts
        if config.data.overlong == "unchecked":  # An older run goes on as it began.
            return
        absent = counts[NOT_IN_CONTEXT]
        if absent > 0.01 * (absent + counts["questions"]) and not config.data.skip_bad_rows:
            raise UserError(
                f"{absent:,} of the {absent + counts['questions']:,} answers of "
                f"{config.data.train} are not in their contexts, and this model can only point at "
                "text. Mend them, or leave them out with --config.data.skip_bad_rows=true."
            )
        self.abstains = counts["unanswerable"] > 0
        if self.abstains and self.given_threshold is None:
            self.tuned = {THRESHOLD: 0.0}
        first, last = (store["answer"].nth(slice(None), side) for side in (0, 1))
        if last.any():
            self._answer_length = math.ceil(np.quantile((last - first + 1)[last > 0], 0.99))

    def settle(self, training: Sequence[Source], scored: Sequence[EvalSet]) -> dict[str, Any]:
        """Lets a predicted answer be as long as 99% of those that the run is trained on."""
        key = "qa.max_answer_length"
        if self._answer_length <= self.config[key] or is_set_by_user(self.config, key):
            return {}
        self.max_answer_length = self._answer_length
        assign(self.config, found := {key: self._answer_length})
        return found
