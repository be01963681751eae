"""Builds a vocabulary shortlist: the few output tokens that a given source is likely to need.

CTranslate2 calls it a vocabulary map, and computes logits for those tokens alone. A source's
candidates are the commonest target tokens, the tokens that most often translate each of its own,
and whatever it takes to copy it.
"""

import itertools
import logging
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # It imports a submodule only when that is used.

from t5x_lite.errors import UserError
from t5x_lite.vocab import Vocab
from t5x_lite.vocab.base import SPACE

log = logging.getLogger(__name__)
Ids = Sequence[int]

SMALLEST_VOCAB = 12_000  # In a smaller one, a batch's candidates would be half of all tokens.
FREQUENT = 2000  # Target tokens that are always candidates.
TRANSLATIONS = 40  # Further candidates for each source token.
PAIRS = 300_000  # The most that are counted, of each source.
_SPACES = (SPACE, "Ġ")  # How SentencePiece and byte-level vocabularies write a space.
_ROWS = 1024  # Source tokens whose counts are in memory at a time.


class Direction(NamedTuple):
    """What all pairs of a source have in common, such as a prefix or two languages' tags."""

    source_start: Ids
    source_end: Ids
    output_start: Ids  # The decoder's start token, and any forced first token.

    def covers(self, source: Ids, output_start: Ids) -> bool:
        """Whether this request is of the kind that the shortlist was built from."""
        start, end = source[: len(self.source_start)], source[len(source) - len(self.source_end) :]
        return [list(x) for x in (start, end, output_start)] == [list(x) for x in self]


class Shortlist(NamedTuple):
    always: list[int]
    by_source_token: list[list[int]]
    directions: list[Direction]

    def vmap(self, names: Sequence[str]) -> str:
        """Returns CTranslate2's file. The line without a source token holds for every source."""
        rules = [("", self.always), *zip(names, self.by_source_token, strict=False)]
        return "".join(f"{key}\t{' '.join(names[x] for x in ids)}\n" for key, ids in rules if ids)


class Corpus(NamedTuple):
    """A sample of one source's pairs, with their special tokens."""

    sources: list[np.ndarray]
    targets: list[np.ndarray]
    direction: Direction


def check_size(vocab: Vocab) -> None:
    if vocab.size < SMALLEST_VOCAB:
        raise UserError(
            f"A shortlist does not pay for a vocabulary of {vocab.size:,} pieces, only from "
            f"{SMALLEST_VOCAB:,} on. Leave out --shortlist."
        )


def sample(pairs: Iterable[tuple[Ids, Ids]], source_end: Ids, output_start: Ids) -> Corpus | None:
    """Draws up to `PAIRS` pairs evenly. Returns None if there are none."""
    rng, kept = random.Random(0), list[tuple[np.ndarray, np.ndarray]]()
    for seen, (source, target) in enumerate(pairs):
        if (at := seen if seen < PAIRS else rng.randrange(seen + 1)) < PAIRS:
            kept[at : at + 1] = [(np.array(source, np.int32), np.array(target, np.int32))]
    if not kept:
        return None
    sources, targets = map(list, zip(*kept, strict=True))
    columns = zip(*sources, strict=False)
    shared = [int(x[0]) for x in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
    return Corpus(sources, targets, Direction(shared, list(source_end), list(output_start)))


def _occurrences(texts: Sequence[np.ndarray], size: int) -> "scipy.sparse.csr_array":
    """Returns [texts, size], with a 1 where a text has a token."""
    ids, ends = np.concatenate(texts), np.cumsum([0, *map(len, texts)])
    found = scipy.sparse.csr_array((np.ones(len(ids), np.float32), ids, ends), (len(texts), size))
    found.sum_duplicates()
    found.data[:] = 1
    return found


def _translations(corpus: Corpus, size: int) -> tuple[list[int], list[list[int]]]:
    """Returns the frequent target tokens, and the others that go best with each source token.

    They are ranked by the cosine between the two tokens' sets of pairs.
    """
    sources, targets = (
        _occurrences(corpus.sources, size).T.tocsr(),
        _occurrences(corpus.targets, size),
    )
    counts = targets.sum(0)
    frequent = np.argsort(-counts, kind="stable")[: min(FREQUENT, np.count_nonzero(counts))]
    weights = 1 / np.sqrt(np.maximum(counts, 1))
    weights[frequent] = 0
    targets.data *= weights[targets.indices]
    targets.eliminate_zeros()
    best = []
    for first in range(0, size, _ROWS):
        scores = sources[first : first + _ROWS] @ targets
        for start, end in itertools.pairwise(scores.indptr):
            order = np.argsort(-scores.data[start:end], kind="stable")[:TRANSLATIONS]
            best.append(scores.indices[start:end][order].tolist())
    return frequent.tolist(), best


def _spellings(piece: str, ids: dict[str, int]) -> list[int]:
    """Lists the tokens that copy a piece: itself, with or without a space, and its characters."""
    bare = piece.lstrip("".join(_SPACES))
    starts = (space + text for space in _SPACES for text in (bare, bare[:1]))
    return [ids[name] for name in (piece, bare, *starts, *bare) if name in ids]


def build(corpora: Sequence[Corpus], vocab: Vocab) -> Shortlist:
    pieces = [vocab.piece(token) for token in range(vocab.size)]
    ids = {piece: token for token, piece in enumerate(pieces)}
    rules = [set(_spellings(piece, ids)) for piece in pieces]
    always = {vocab.eos_id, *(ids[x] for x in _SPACES if x in ids)}
    always |= {token for token, piece in enumerate(pieces) if piece.startswith("<0x")}
    for corpus in corpora:  # Each has its own, or a large language would crowd out a small one.
        frequent, translations = _translations(corpus, vocab.size)
        written = np.unique(np.concatenate(corpus.targets)).tolist()
        always |= {*frequent, *(token for token in written if len(pieces[token]) == 1)}
        for rule, found in zip(rules, translations, strict=True):
            rule.update(found)
    count = sum(len(corpus.sources) for corpus in corpora)
    log.info("Shortlist: from %s pairs, with %d tokens for every source", f"{count:,}", len(always))
    directions = [corpus.direction for corpus in corpora]
    return Shortlist(sorted(always), [sorted(rule - always) for rule in rules], directions)
