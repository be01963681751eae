"""SentencePiece, for translation and T5."""

import io
from collections.abc import Iterable, Sequence

import sentencepiece

from t5x_lite import files
from t5x_lite.errors import UserError
from t5x_lite.vocab.base import Vocab


class SentencePiece(Vocab):
    kind = "sentencepiece"
    filename = "spiece.model"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)
        self._pieces = self.size = self._processor.get_piece_size()
        self.unk_id = self._processor.unk_id()
        # SentencePiece's defaults have no padding id: missing ids are added after the last piece.
        self.eos_id = self._or_new(self._processor.eos_id())
        self.pad_id = self._or_new(self._processor.pad_id())

    def _or_new(self, token: int) -> int:
        if token < 0:
            token, self.size = self.size, self.size + 1
        return token

    @classmethod
    def read(cls, path: files.PathLike) -> "SentencePiece":
        try:
            return cls(files.read_bytes(path))
        except (RuntimeError, OSError, ValueError):
            raise UserError(f"{path} is not a SentencePiece model.") from None

    @classmethod
    def train(cls, texts: Sequence[str], size: int) -> "SentencePiece":
        """At most `size` byte-pair pieces, with T5's ids: padding 0, end 1, unknown 2."""
        model = io.BytesIO()
        # Small corpora keep every character; in large ones the rarest are noise.
        coverage = 1.0 if len(texts) < 200_000 else 0.99995
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=coverage,
                pad_id=0,
                eos_id=1,
                unk_id=2,
                bos_id=-1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            reason = str(error).rpartition("] ")[2]
            raise UserError(f"Cannot train a vocabulary of vocab.size={size}: {reason}") from None
        return cls(model.getvalue())

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(list(texts), num_threads=-1 if len(texts) > 64 else 1)

    def decode(self, ids: Iterable[int]) -> str:
        return self._processor.decode([int(token) for token in ids if token < self._pieces])

    def piece(self, token: int) -> str:
        return self._processor.id_to_piece(int(token)) if token < self._pieces else f"<{token}>"

    def serialize(self) -> bytes:
        return self._model
