"""SentencePiece, WordPiece and TensorFlow's subword format, behind one protocol."""

from typing import Any

from t5x_lite import files
from t5x_lite.vocab.base import Vocab
from t5x_lite.vocab.sentencepiece import SentencePiece
from t5x_lite.vocab.subword import Subwords
from t5x_lite.vocab.wordpiece import WordPiece

__all__ = ["KINDS", "SentencePiece", "Subwords", "Vocab", "WordPiece", "read"]

KINDS: dict[str, Any] = {kind.kind: kind for kind in (SentencePiece, Subwords, WordPiece)}


def read(path: files.PathLike, lowercase: bool | None = None) -> Vocab:
    """Reads a vocabulary file of any kind, told apart by its content."""
    with files.open_bytes(path) as stream:
        head = stream.read(64)
    # A SentencePiece model opens with a piece: field 1, its length, then field 1 again.
    if head[:1] == head[2:3] == b"\n":
        return SentencePiece.read(path)
    if b"'<pad>" in head.replace(b"\0", b""):
        return Subwords.read(path)
    return WordPiece.read(path, lowercase=lowercase)
