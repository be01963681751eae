"""The examples of masked LM: passages of text, which are masked anew in every batch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from t5x_lite.data import overlong, sentences
from t5x_lite.data.columns import Column
from t5x_lite.data.masking import Masker
from t5x_lite.data.packing import Rows
from t5x_lite.data.source import Source, numeric_features
from t5x_lite.data.store import Example, Store, chunks
from t5x_lite.errors import UserError
from t5x_lite.inference.runner import Batch
from t5x_lite.tasks.encoder_task import EncoderExamples

EVAL_RATE = 0.15  # Whatever training masks, so that the losses of any two runs compare.


def read_lines(source: Source, counts: Counter[str], column: str, documents: bool) -> Iterator[str]:
    return source.lines(Column((column or "text",), "data.text_column"), counts, documents)


class MaskedLmExamples(EncoderExamples):
    """An example's `label` is 1 where its second text does not follow its first."""

    fields = {"tokens": "int32", "types": "int8", "label": "float32"}

    text_column: str = ""
    rate: float = 0.15  # The share of tokens to predict in training.
    whole_word: bool = False
    max_predictions: int | None = None  # In a row.
    documents: bool = False  # Whether lines are joined up to the next empty one.
    next_sentence: bool = False
    seed: int = 0  # It decides which pairs are swapped for next-sentence prediction.

    @property
    def per_row(self) -> int:
        return self.slots if self.next_sentence else super().per_row

    @property
    def mask_id(self) -> int:
        if self.vocab.mask_id < 0:
            raise UserError(
                "masked_lm needs a vocabulary with a mask token, such as [MASK] or <mask>, and "
                f"this one ({self.vocab.filename}) has none."
            )
        return self.vocab.mask_id

    def input_texts(self, source: Source, training: bool) -> Iterable[str]:
        return filter(None, read_lines(source, Counter(), self.text_column, self.documents))

    def store_settings(self) -> Any:
        return [self.documents, self.next_sentence and [self.seed]]

    def _records(self, source: Source, counts: Counter[str]) -> Iterator[Example]:
        """Yields BERT's pre-training records with their masks undone, to draw new ones."""
        names = ["masked_lm_positions", "masked_lm_ids", "masked_lm_weights"]
        for where, features in source.examples():
            example = self.record_tokens(where, features)
            tokens = example["tokens"]
            for at, token, weight in zip(*numeric_features(where, features, *names), strict=False):
                if weight:
                    self.checked_ids(where, [at], len(tokens))
                    tokens[at] = self.checked_ids(where, [token])[0]
            label: Sequence[int] = [0]
            if self.next_sentence:
                (label,) = numeric_features(where, features, "next_sentence_labels")
                label = self.checked_ids(where, label[:1] or [None], 2)
            if source.keeps(counts, tokens):  # Copies are alike only now, without their masks.
                yield {**example, "label": label}

    def _encoded_lines(
        self, source: Source, counts: Counter[str], room: int, rule: str
    ) -> Iterator[list[int]]:
        for chunk in chunks(read_lines(source, counts, self.text_column, self.documents), 1024):
            for text, ids in zip(chunk, self.vocab.encode_batch(chunk), strict=True):
                counts["dropped: no tokens"] += bool(text and not ids)
                ids = list(overlong.kept_part(rule, ids, room, counts))
                counts["split: longer than a row"] += len(ids) > room
                if ids or not text:
                    yield ids

    def examples(self, source: Source, counts: Counter[str], training: bool) -> Iterator[Example]:
        if source.is_tfrecord:
            yield from self._records(source, counts)
            return
        template = self.vocab.pair_template if self.next_sentence else self.vocab.template
        room = self.length - template.extra
        if room < 1 + self.next_sentence:
            raise UserError(f"data.max_length={self.length} leaves no room for text.")
        lines = self._encoded_lines(source, counts, room, self.overlong(source) if training else "")
        passages = sentences.passages(lines, room, self.documents)
        pairs: Iterable[tuple[list[int], list[int] | None, int]]
        if self.next_sentence:
            pairs = sentences.sentence_pairs(passages, self.seed if training else 0, counts)
        else:
            pairs = (([token for line in lines for token in line], None, 0) for lines in passages)
        for first, second, label in pairs:
            # A second part that was swapped in may be a few tokens longer than the true one.
            counts["truncated"] += sentences.full_length(self.vocab, first, second) > self.length
            yield {**sentences.join(self.vocab, first, second, self.length), "label": [label]}

    def _slots(self, rate: float) -> int:
        """Returns 4/3 of the predictions expected in a row, rounded up to a multiple of 8."""
        return math.ceil(rate * self.length / 6) * 8

    def batch(self, store: Store, rows: Rows) -> Batch:
        vocab, rate, slots = self.vocab, self.rate, self.max_predictions or self._slots(self.rate)
        # Only training rows have draws. A blank batch has no store, and stands for one of those.
        if len(store) and not np.any(rows.draws):
            rate, slots = EVAL_RATE, max(self.max_predictions or 0, self._slots(EVAL_RATE))
        masker = Masker(
            rate=rate,
            max_predictions=slots,
            mask_id=self.mask_id,
            special_ids=vocab.special_ids,
            vocab_size=vocab.size,
            continues_word=vocab.continues_word if self.whole_word else None,
        )
        layout, inputs = self.inputs(store, rows)
        masked = masker(layout, rows)
        batch = {"inputs": inputs | {"tokens": masked.pop("tokens")}, **masked}
        return batch | (self.labelled_slots(store, rows, layout) if self.next_sentence else {})

    def show(self, batch: Batch) -> list[str]:
        """Writes a token to predict as `{what the model sees|the answer}`."""
        lines, inputs = [], batch["inputs"]
        for row in range(len(inputs["tokens"])):
            pieces = self.pieces(inputs, row)
            for slot in np.flatnonzero(batch["masked_weights"][row]):
                at, answer = batch["masked_columns"][row, slot], batch["masked_ids"][row, slot]
                pieces[at] = f"{{{pieces[at]}|{self.vocab.piece(answer)}}}"
            lines.append(f"row {row} {' '.join(pieces)}")
        return lines
