"""A tagger's predictions as tags and as entities, and their scores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from t5x_lite.data.columns import Column
from t5x_lite.errors import UserError
from t5x_lite.inference import encoder
from t5x_lite.inference.runner import Params, Runner
from t5x_lite.metrics import label_scores
from t5x_lite.metrics.entities import EntityCounts
from t5x_lite.tasks.examples import EvalSet
from t5x_lite.tasks.predictor import Evaluation, Predictor, instance_text
from t5x_lite.tasks.tagging import tagged_text
from t5x_lite.tasks.tagging.examples import Encoded, TaggingExamples
from t5x_lite.tasks.tagging.objective import TaggingObjective
from t5x_lite.tasks.tagging.tag_schemes import OUTSIDE, Entity
from t5x_lite.tasks.tagging.tagged_text import Sentence
from t5x_lite.text.normalise import clean


class TaggingPredictor(Predictor, TaggingExamples, TaggingObjective):
    metrics = ("f1", "precision", "recall", "loss")
    readers = dict.fromkeys(("conll", "conllu"), "conll")  # For `predict`, other files are text.
    output_suffix = ".conll"
    prediction_columns = ("entities",)

    @staticmethod
    def _by_word(encoded: Sequence[Encoded], outputs: encoder.Outputs) -> list[np.ndarray]:
        """Returns each sentence's log-probabilities, as [words that have tokens, tags]."""
        columns = [each for sentence in encoded for each in sentence.columns]
        logits = ((at, row[columns[at]]) for at, row in outputs)
        found = {at: x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for at, x in logits}
        parts = (found[at] for at in range(len(columns)))
        return [np.concatenate([next(parts) for _ in sentence.columns]) for sentence in encoded]

    def _decode(self, encoded: Encoded, scores: np.ndarray) -> tuple[list[str], list[Entity]]:
        """Returns the tags and the entities. A word without tokens joins the entity around it."""
        kept, best = encoded.kept.tolist(), [self.labels[at] for at in scores.argmax(-1)]
        found = self.scheme.entities(best)
        entities = [Entity(kind, kept[start], kept[end - 1] + 1) for kind, start, end in found]
        indices = self.scheme.indices(entities, len(encoded.sentence.words))
        tags = [self.labels[at] if at >= 0 else OUTSIDE for at in indices]
        for at, tag in zip(kept, best, strict=True):
            tags[at] = tag
        return tags, entities

    def evaluate(self, runner: Runner, params: Params, data: EvalSet) -> Evaluation:
        head, rows = self.logits, self.eval_rows(data.store, runner.rows)
        outputs = encoder.packed(runner, head, params, data.store, rows, self.inputs)
        predicted, true, lines, losses = [], [], [], list[float]()
        for encoded, scores in zip(data.texts, self._by_word(data.texts, outputs), strict=True):
            sentence = encoded.sentence
            tags, entities = self._decode(encoded, scores)
            predicted.append(entities)
            true.append(self.true_entities(sentence))
            right = self.tag_indices(sentence)[encoded.kept]
            losses += (-scores[right >= 0, right[right >= 0]]).tolist()
            columns = filter(None, [sentence.words, sentence.tags, tags])
            for cells in zip(*columns, strict=True):
                lines.append("\t".join(" ".join(cell.split()) or "_" for cell in cells))
            lines.append("")
        evaluation, counts = (
            Evaluation({"examples": len(true)}, lines),
            EntityCounts(predicted, true),
        )
        if true.count(None) < len(true):
            evaluation.scores |= counts.overall() | {"per_label": counts.by_type()}
            evaluation.samples = [label_scores.table(evaluation.scores)]
            evaluation.rescore = counts.overall
        if losses:
            evaluation.scores["loss"] = float(np.mean(losses))
        if None in true:
            evaluation.scores["unlabelled"] = true.count(None)
        return evaluation

    def instance_columns(self) -> dict[str, Column]:
        """The column holds raw text or a list of words. In a CoNLL file it has a number."""
        named = self.text_column
        first = ("text", named) if named.isdigit() else (named or "text", "text")
        names = tuple(dict.fromkeys((*first, "tokens", "words")))
        return {"text": Column(names, "data.text_column", raw=True)}

    def parse(self, instance: Any) -> tuple[str, list[tuple[int, int]], Encoded]:
        """Takes raw text, or a list of words. Offsets then count in the words joined by spaces."""
        if isinstance(instance, dict) and (unknown := set(instance) - {"text"}):
            raise UserError(f'unknown key {unknown.pop()!r:.40}; expected "text".')
        given: Any = instance.get("text") if isinstance(instance, dict) else instance
        is_divided = isinstance(given, list) and all(isinstance(word, str) for word in given)
        text = " ".join(given) if is_divided else given
        instance_text(text)  # Checked, and then kept as it was sent.
        offsets = tagged_text.word_offsets(given)
        words = [clean(text[start:end]) for start, end in offsets]
        return text, offsets, next(self.encode([Sentence(words)], Counter()))

    def predict(self, runner: Runner, params: Params, parsed: Sequence[Any]) -> list[Any]:
        encoded = [each for _, _, each in parsed]
        examples = [example for each in encoded for example in each.examples]
        outputs = encoder.bucketed(runner, self.logits, params, examples, self.length)
        pairs = zip(parsed, self._by_word(encoded, outputs), strict=True)
        return [list(self._spans(text, at, each, scores)) for (text, at, each), scores in pairs]

    def _spans(
        self, text: str, offsets: list[tuple[int, int]], encoded: Encoded, scores: np.ndarray
    ) -> Iterator[dict[str, Any]]:
        """An entity's score is the mean probability of its words' tags."""
        probabilities = np.exp(scores.max(-1))
        for kind, first, after in self._decode(encoded, scores)[1]:
            start, end = offsets[first][0], offsets[after - 1][1]
            score = float(
                probabilities[slice(*np.searchsorted(encoded.kept, [first, after]))].mean()
            )
            yield {
                "label": kind,
                "text": text[start:end],
                "start": start,
                "end": end,
                "score": score,
            }
