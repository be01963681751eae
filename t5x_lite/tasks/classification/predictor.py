"""A classifier's predictions, and their scores."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from t5x_lite.data import label_names
from t5x_lite.data.columns import Column
from t5x_lite.data.schema import LabelEncoder
from t5x_lite.data.sentences import Windowed
from t5x_lite.data.store import Store
from t5x_lite.errors import UserError
from t5x_lite.inference import encoder
from t5x_lite.inference.runner import Batch, Params, Runner, one_per_row, padded
from t5x_lite.metrics import LABEL_METRICS, label_scores
from t5x_lite.tasks.classification import label_counts, labelled_text
from t5x_lite.tasks.classification.examples import ClassificationExamples
from t5x_lite.tasks.classification.objective import ClassificationObjective
from t5x_lite.tasks.examples import EvalSet
from t5x_lite.tasks.predictor import Evaluation, Predictor, instance_text
from t5x_lite.text import delimited

# The inputs of TensorFlow's BERT classifier, and our names for them.
ID_INPUTS = {"input_word_ids": "tokens", "input_mask": "segments", "input_type_ids": "types"}


class ClassificationPredictor(Predictor, ClassificationExamples, ClassificationObjective):
    output_suffix = ".tsv"
    label_threshold = 0.5  # With several labels, a text gets those that are more probable.

    def metric_names(self, best_metric: str) -> list[str]:
        """Returns the usual metrics, and `best_metric` if it is one label's, like `spam/recall`."""
        if not self.labels:
            return ["pearson", "spearman"]
        task = self.schema.glue_task
        usual = ("micro_f1", "macro_f1") if self.multi_label else task.metrics if task else ()
        names = list(dict.fromkeys([*usual, "accuracy", "macro_f1"]))
        label, slash, score = best_metric.rpartition("/")
        if slash and (label not in self.labels or score not in label_scores.PER_LABEL):
            raise UserError(
                f"train.best_metric is {best_metric!r}. Write LABEL/precision, "
                f"LABEL/recall or LABEL/f1, with one of {label_names.listing(self.labels)}."
            )
        return [*names, best_metric] if slash else names

    def _logits_and_losses(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        logits = self.logits(params, batch)
        return logits, self.example_losses(logits, batch["labels"])

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        total = np.logaddexp(logits, 0) if self.multi_label else np.logaddexp.reduce(logits.T)
        return np.exp(logits - total.reshape(len(logits), -1))

    def _decide(self, logits: np.ndarray) -> np.ndarray:
        """Turns [examples, outputs] logits into indices, multi-hot vectors or scores."""
        if self.multi_label:
            return self._probabilities(logits) > self.label_threshold
        return logits.argmax(-1) if self.labels else logits[:, 0]

    def _cell(self, named: Any) -> Any:
        """Returns a prediction as a table's cell, with several labels joined by the separator."""
        if not self.multi_label:
            return named
        return next(delimited.lines([named], self.schema.label_separator, verbatim=True))

    def _scores(self, predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
        """Returns those of `self.metrics` that compare predictions with labels."""
        scores = label_scores.overall(predicted, true, len(self.labels)) if self.labels else {}
        for name in self.metrics:
            label, slash, score = name.rpartition("/")
            if slash:
                scores[name] = label_scores.per_label(predicted, true, self.labels)[label][score]
            elif name == "f1":  # The positive class is the one that GLUE calls 1.
                positive = LabelEncoder(self.schema, self.labels)("GLUE's F1", "1")
                scores[name] = LABEL_METRICS[name](predicted == positive, true == positive)
            elif name in LABEL_METRICS and name not in scores:
                scores[name] = LABEL_METRICS[name](predicted, true)
        return {name: scores[name] for name in self.metrics if name in scores}

    def _truth(self, store: Store) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels as `_decide` would give them, and which examples have any."""
        if self.multi_label:
            flags, known = label_counts.flags(store["label"], len(self.labels))
            return flags, known & flags.any()  # A column that is empty throughout says nothing.
        values = store["label"].values[store["label"].starts]
        return np.nan_to_num(values).astype(int if self.labels else float), np.isfinite(values)

    def evaluate(self, runner: Runner, params: Params, data: EvalSet) -> Evaluation:
        """The loss is without class weights, so that runs with and without them compare."""
        store = data.store
        logits, losses = np.zeros((len(store), len(self.labels) or 1)), np.zeros(len(store))
        for rows in self.eval_rows(store, runner.rows):
            outputs = runner(self._logits_and_losses, params, self.batch(store, rows))
            logits[rows.examples], losses[rows.examples] = (x[rows.row, rows.slot] for x in outputs)
        true, known = self._truth(store)
        if long := list(data.windows):
            logits[long] = self._text_logits(runner, params, [data.windows[at][0] for at in long])
            losses[long] = self.example_losses(jnp.asarray(logits[long]), jnp.asarray(true[long]))
        predicted = self._decide(logits)

        def rescore(chosen: np.ndarray) -> dict[str, float]:
            if not len(chosen := chosen[known[chosen]]):
                return dict.fromkeys(self.metrics, math.nan)
            scores = self._scores(predicted[chosen], true[chosen])
            return scores | {"loss": float(losses[chosen].mean())}

        cells = [self._cell(self.label_name(x)) if self.labels else f"{x:.6f}" for x in predicted]
        places = data.texts or [(at, at) for at in range(len(store))]
        table: list[list[Any]] = [["index", "prediction"]]
        table += [[index, None if at is None else cells[at]] for index, at in places]
        if self.truncates and data.truncated:
            marks = ["truncated", *(at in data.truncated for _, at in places)]
            table = [[*row, mark] for row, mark in zip(table, marks, strict=True)]
        result = Evaluation({}, list(delimited.lines(table, "\t")))
        if known.any():
            result.scores, result.rescore = rescore(np.arange(len(store))), rescore
        if known.any() and self.labels:
            result.scores |= label_scores.details(predicted[known], true[known], self.labels)
            result.samples = [label_scores.table(result.scores)]
        if not known.all():
            result.scores["unlabelled"] = int((~known).sum())
        return result

    def _parse_ids(self, instance: dict[str, Any]) -> dict[str, Any]:
        if set(instance) != set(ID_INPUTS):
            raise UserError(f'expected "text", or exactly {", ".join(ID_INPUTS)}.')
        rows = list(instance.values())
        if not all(isinstance(row, list) and 0 < len(row) == len(rows[0]) for row in rows):
            raise UserError(f"{', '.join(ID_INPUTS)} must be lists of one length, not empty.")
        if len(rows[0]) > self.length:
            raise UserError(f"the rows have {len(rows[0])} ids; the limit is {self.length}.")
        sizes = self.shape.vocab_size, 2, self.shape.token_types
        return {
            ours: self.checked_ids(name, instance[name], size)
            for (name, ours), size in zip(ID_INPUTS.items(), sizes, strict=True)
        }

    def parse(self, instance: Any) -> tuple[Windowed, bool]:
        """Returns the instance's windows, and whether it came as ids, which get plain logits."""
        if isinstance(instance, dict) and "text" not in instance:
            parsed = self._parse_ids(instance)
            # The mask counts from 1 here, so that padding added to fill a bucket is a third kind.
            mask = parsed["segments"]
            end = len(mask) - mask[::-1].index(1) if mask[0] else len(mask)
            parsed["segments"] = [flag + 1 for flag in mask]
            return Windowed([{name: row[:end] for name, row in parsed.items()}], [1.0]), True
        if isinstance(instance, dict) and (unknown := set(instance) - {"text", "text_pair"}):
            raise UserError(f'unknown key {unknown.pop()!r:.40}; expected "text" and "text_pair".')
        paired = isinstance(instance, dict) and instance.get("text_pair") is not None
        texts = instance_text(instance), instance_text(instance, "text_pair") if paired else None
        (pair,) = self.encode_pairs([texts], self.reads_specials)
        return self.windowed(*pair, self.truncates), False

    def _text_logits(self, runner: Runner, params: Params, texts: Sequence[Windowed]) -> np.ndarray:
        """Returns [texts, outputs]. With several labels, a text has those of any of its windows."""
        rows = [{"segments": [1] * len(x["tokens"]), **x} for text in texts for x in text.examples]
        logits = np.zeros((len(rows), len(self.labels) or 1))
        buckets = list(runner.buckets([len(row["tokens"]) for row in rows], self.length))

        def batch(indices: list[int], size: tuple[int, int]) -> Batch:
            inputs = one_per_row([], size)
            for name in ID_INPUTS.values():
                inputs[name] = padded([rows[at][name] for at in indices], size)
            return {"inputs": inputs, "starts": np.zeros((size[0], 1), np.int32)}

        outputs = runner.map(self.logits, params, (batch(*bucket) for bucket in buckets))
        for (indices, _), found in zip(buckets, outputs, strict=True):
            logits[indices] = found[: len(indices), 0]
        return encoder.pooled(logits, texts, largest=self.multi_label)

    def predict(self, runner: Runner, params: Params, parsed: Sequence[Any]) -> list[Any]:
        logits = self._text_logits(runner, params, [text for text, _ in parsed])
        if not parsed:
            return []
        outputs = logits.tolist(), self._decide(logits), self._probabilities(logits).tolist()
        return list(map(self._answer, parsed, *outputs))

    def _answer(
        self, parsed: Any, logits: list[float], decision: Any, probabilities: list[float]
    ) -> Any:
        text, as_ids = parsed
        if as_ids:
            return logits
        answer = {self._answer_key: self.label_name(decision)}
        if self.labels:
            answer["probabilities"] = dict(zip(self.labels, probabilities, strict=True))
        return answer | ({"truncated": True} if text.truncated else {})

    @property
    def _answer_key(self) -> str:
        return "labels" if self.multi_label else "label" if self.labels else "score"

    def instance_columns(self) -> dict[str, Column]:
        return labelled_text.text_columns(self.schema)

    def cells(self, prediction: Any) -> list[Any]:
        probabilities = prediction.get("probabilities", {}).values()
        marks = [prediction.get("truncated", False)] * self.truncates
        return [self._cell(prediction[self._answer_key]), *probabilities, *marks]
