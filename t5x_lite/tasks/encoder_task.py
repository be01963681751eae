"""What the tasks on an encoder share: rows of texts or pairs, and reading long texts in windows."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t5x_lite.artifact import Artifact
from t5x_lite.config import Config
from t5x_lite.data import overlong, sentences
from t5x_lite.data.packing import Layout, Rows
from t5x_lite.data.sentences import Tokens, Windowed
from t5x_lite.data.source import Features, Source, numeric_features
from t5x_lite.data.store import Store
from t5x_lite.errors import UserError
from t5x_lite.inference.runner import Batch, Params
from t5x_lite.inference.tracing import one_example
from t5x_lite.models.family import Encoder
from t5x_lite.tasks.examples import Examples
from t5x_lite.tasks.task import Task
from t5x_lite.vocab import Vocab, WordPiece


class EncoderExamples(Examples):
    """Examples such as `[CLS] a [SEP] b [SEP]`, with the fields `tokens` and `types`."""

    @property
    def slots(self) -> int:
        """The most examples in a row, for a head that gives one output for each example."""
        return max(self.length // 8, 1) if self.pack else 1

    @property
    def reads_specials(self) -> bool:
        """Whether `[SEP]` in a text to predict on is that token, as for a published model.

        To a model that was trained here it stays text, as it was in training.
        """
        engine = self.model.engine
        return engine.published if engine else self.model.version == "initial"

    @property
    def truncates(self) -> bool:
        """Whether predictions read only the beginning of a long text, and say so."""
        return self.overlong_rule == "cut"

    def truncates_set(self, source: Source) -> bool:
        """Whether the long texts of a set to score are truncated, and not read in windows."""
        rule = self.overlong(source)
        # A run from before `data.overlong` goes on choosing its best checkpoint as it began to.
        return rule == "cut" or (rule == "unchecked" and self.is_training and not source.is_test)

    def encode_pairs(
        self, pairs: Sequence[tuple[str, str | None]], special: bool = False
    ) -> list[tuple[Tokens, Tokens | None]]:
        """Returns all the token ids of each text, and of its second text if it has one."""
        encode = self.vocab.encode_inputs if special else self.vocab.encode_batch
        firsts = encode([first for first, _ in pairs])
        seconds = iter(encode([second for _, second in pairs if second]))
        return [
            (ids, (second and next(seconds)) or None)
            for ids, (_, second) in zip(firsts, pairs, strict=True)
        ]

    def trains_on(self, length: int, rule: str, counts: Counter[str]) -> bool:
        """Whether an example of this length is trained on, if need be after truncation."""
        fits = length <= self.length
        return fits or overlong.is_cut(rule, "cut", {"data.max_length": length}, counts)

    def windowed(self, first: Tokens, second: Tokens | None, truncate: bool) -> Windowed:
        """Returns a text or pair as the rows that it is scored or predicted in."""
        if not truncate:
            return sentences.in_windows(self.vocab, first, second, self.length)
        truncated = sentences.full_length(self.vocab, first, second) > self.length
        return Windowed([sentences.join(self.vocab, first, second, self.length)], [1.0], truncated)

    def record_tokens(self, where: str, features: Features) -> dict[str, list[int]]:
        """Returns the tokens and types of one of BERT's padded TFRecords."""
        names = "input_ids", "input_mask", "segment_ids"
        tokens, mask, types = numeric_features(where, features, *names)
        length = sum(mask)
        if not len(tokens) == len(mask) == len(types) or not all(mask[:length]) or not length:
            raise UserError(f"{where}: input_mask must be ones, then zeros, as long as the ids.")
        if length > self.length:
            raise UserError(f"{where}: {length} tokens, but data.max_length is {self.length}.")
        return {
            "tokens": list(self.checked_ids(where, tokens[:length])),
            "types": list(self.checked_ids(where, types[:length], self.model.shape.token_types)),
        }

    def inputs(self, store: Store, rows: Rows) -> tuple[Layout, dict[str, np.ndarray]]:
        """Returns where the examples lie in these rows, and the encoder's [rows, length] inputs."""
        layout = Layout(store["tokens"], rows, self.length)
        types = layout.spread(store["types"].values[layout.offset])
        return layout, layout.arrays() | {"types": types}

    def labelled_slots(self, store: Store, rows: Rows, layout: Layout) -> Batch:
        """Returns each example's first column, label and weight, as [rows, slots] arrays."""
        labels = store["label"].nth(rows.examples)
        return {
            "starts": rows.by_slot(layout.columns.astype(np.int32), self.slots),
            "labels": rows.by_slot(np.nan_to_num(labels), self.slots),
            "weights": rows.by_slot(np.isfinite(labels).astype(np.float32), self.slots),
        }

    def pieces(self, inputs: Batch, row: Any, slot: int | None = None) -> list[str]:
        """Returns the tokens of a row as text, for `show`, or only those of one of its examples."""
        segments = inputs["segments"][row]
        tokens = inputs["tokens"][row][segments > 0 if slot is None else segments == slot + 1]
        return list(map(self.vocab.piece if self.model.vocab else str, tokens))

    def trace_inputs(self, text: str, other: str | None) -> list[Batch]:
        return self.one_row(*self.encode_pairs([(text, other)], self.reads_specials)[0])

    def one_row(self, first: Tokens, second: Tokens | None) -> list[Batch]:
        """Returns the inputs of a text or pair that has to fit one row, for a trace."""
        example, *more = self.windowed(first, second, self.truncates).examples
        if more:
            raise UserError(
                f"The text is longer than data.max_length={self.length}, and a trace shows one "
                "row. Shorten it, or set data.overlong=cut."
            )
        return [one_example(example["tokens"], example["types"])]


class EncoderTask(Task, EncoderExamples):
    """A task that runs on any encoder, and trains a WordPiece vocabulary."""

    runs_on = Encoder
    engine: Callable[[Batch], np.ndarray] | None = None  # In an ONNX export: the module's stand-in.

    def __init__(self, config: Config, model: Artifact, platform: str) -> None:
        shape, length = model.shape, config.data.max_length
        if shape.positions in ("learned", "sinusoidal") and length > shape.max_positions:
            raise UserError(
                f"data.max_length is {length}, but the model has only "
                f"{shape.max_positions} positions."
            )
        super().__init__(config, model, platform)

    def apply(self, params: Params, *args: Any, method: Any, **options: Any) -> Any:
        if self.engine:
            return self.engine(args[0])
        return super().apply(params, *args, method=method, **options)

    @classmethod
    def train_vocab(cls, config: Config, texts: Sequence[str]) -> Vocab:
        vocab = config.vocab
        return WordPiece.train(texts, vocab.size, vocab.lowercase is not False, vocab.strip_accents)
