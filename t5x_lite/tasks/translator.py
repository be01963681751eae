"""Source ids to text: a model, a search and length buckets put together."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_lite import sharding
from t5x_lite.config import Config
from t5x_lite.decoding.beam import beam_search
from t5x_lite.decoding.sampling import sample
from t5x_lite.decoding.search import Outputs, Split
from t5x_lite.errors import UserError
from t5x_lite.models.transformer import Transformer
from t5x_lite.tasks.runner import Runner, one_per_row
from t5x_lite.tasks.task import Batch, Params
from t5x_lite.vocab import Vocab

log = logging.getLogger(__name__)


class Hypothesis(NamedTuple):
    text: str
    score: float  # The log-probability over the length penalty.


@dataclass(frozen=True)
class Search:
    """The `decode` keys of a config, hashable so that they can be static under `jit`."""

    beam_size: int
    alpha: float
    temperature: float
    top_k: int
    extra_length: int
    max_source_length: int
    seed: int
    n_best: int = 1

    @classmethod
    def of(cls, config: Config, n_best: int = 1) -> "Search":
        if n_best < 1 or (n_best > config.decode.beam_size and not config.decode.temperature):
            raise UserError(
                f"The n-best count is {n_best}; it must be from 1 to the beam's width, "
                f"{config.decode.beam_size}."
            )
        return cls(**config.decode.to_dict(), seed=config.seed, n_best=n_best)

    @property
    def uses_beam(self) -> bool:
        return self.beam_size > 1 and not self.temperature


class Translator:
    def __init__(self, module: Transformer, vocab: Callable[[], Vocab]) -> None:
        self._module, self._vocab = module, vocab

    def decode(self, params: Params, batch: Batch, search: Search) -> Outputs:
        """The jitted part."""
        inputs, caps = batch["inputs"], batch["caps"]
        rows, length = len(caps), inputs["tokens"].shape[1] + search.extra_length
        short = inputs["tokens"].shape[1] * 5 // 4 + 4
        variables = {"params": sharding.gather(params, self._module.options.dtype)}

        def call(method: str, *args: Any) -> Any:
            return self._module.apply(variables, *args, method=method)

        def step(tokens: Any, position: Any, ancestry: Any, cache: Any) -> Any:
            source, own = cache
            logits, own = call("decode_step", *source, tokens, position, ancestry, own)
            return logits, (source, own)

        def grow(cache: Any) -> Any:
            more = [(0, 0), (0, 0), (0, (length - short) * width), (0, 0)]
            return cache[0], jax.tree.map(lambda x: jnp.pad(x, more), cache[1])

        # Rows and cache cost a CPU their full price. On a mesh, regrouping them would cost more.
        splits = sharding.on_cpu() and jax.sharding.get_abstract_mesh().size == 1
        splits = splits and rows >= 16 and rows % 4 == 0 and short < length
        split = Split(short, grow) if splits else None
        width = search.beam_size if search.uses_beam else search.n_best
        own = call("empty_cache", rows, width, short if splits else length)
        cache = (call("encode", inputs), inputs["segments"]), own
        common = step, cache, caps, length, self._vocab().eos_id
        if search.uses_beam:
            return beam_search(*common, width, search.alpha, search.n_best, split)
        options = search.temperature, search.top_k, search.alpha, width, split
        return sample(*common, batch["seeds"], *options)

    @staticmethod
    def batch(sources: Sequence[Sequence[int]], size: tuple[int, int], search: Search) -> Batch:
        caps, seeds = np.zeros(size[0], np.int32), np.zeros(size[0], np.uint32)
        for row, ids in enumerate(sources):
            caps[row] = len(ids) + search.extra_length
            # From the sentence, so that a sample does not depend on its batch either.
            seeds[row] = zlib.crc32(np.array(ids, np.int32).tobytes(), search.seed)
        return {"inputs": one_per_row(sources, size), "caps": caps, "seeds": seeds}

    def __call__(
        self, runner: Runner, params: Params, sources: Sequence[Sequence[int]], search: Search
    ) -> list[list[Hypothesis]]:
        """The n best outputs of each source. An empty source has empty ones."""
        vocab, limit = self._vocab(), search.max_source_length
        if cut := sum(len(ids) >= limit for ids in sources):
            log.warning("%d line(s) truncated to decode.max_source_length=%d tokens.", cut, limit)
        places = [at for at, ids in enumerate(sources) if len(ids)]
        filled = [[*sources[at][: limit - 1], vocab.eos_id] for at in places]
        results = [[Hypothesis("", 0.0)] * search.n_best for _ in sources]
        unknown = 0
        for indices, size in runner.buckets([len(ids) for ids in filled], limit):
            batch = self.batch([filled[at] for at in indices], size, search)
            outputs = runner(self.decode, params, batch, search)
            for at, *row in zip(indices, *outputs, strict=False):
                results[places[at]] = []
                for tokens, length, score in zip(*row, strict=True):
                    known = [token for token in tokens[:length] if token != vocab.unk_id]
                    unknown += length - len(known)
                    text = vocab.decode(known).replace("\n", " ")
                    results[places[at]].append(Hypothesis(text, float(score)))
        if unknown:
            log.warning("%d unknown token(s) left out of the output.", unknown)
        return results
