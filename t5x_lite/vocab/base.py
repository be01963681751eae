"""What every vocabulary offers."""

import abc
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from t5x_lite import files


class Vocab(abc.ABC):
    kind: str  # Its name in config.json.
    filename: str  # Its file in a work directory or export.
    size: int
    pad_id: int
    eos_id: int
    unk_id: int  # -1 if the vocabulary can spell anything.

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without any special token. Text that spells a special token stays text."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abc.abstractmethod
    def piece(self, token: int) -> str: ...

    @abc.abstractmethod
    def serialize(self) -> bytes:
        """The content of its file."""

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that `read` needs besides the file."""
        return {}

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def fingerprint(self) -> str:
        return files.fingerprint(self.serialize().hex(), self.options)


def compose(pieces: Sequence[str]) -> list[str]:
    """Composes the accents of a vocabulary that was saved with decomposed ones.

    A vocabulary with any composed accent is left alone: its combining marks are meant.
    """
    if not all(unicodedata.is_normalized("NFD", piece) for piece in pieces):
        return list(pieces)
    return [unicodedata.normalize("NFC", piece) for piece in pieces]
