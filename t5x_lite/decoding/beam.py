"""Beam search with separate live and finished hypotheses, as in Vaswani et al. (2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_lite.decoding.search import Outputs, Step, length_penalty

_CHUNK = 128


class _State(NamedTuple):
    position: Array
    live: Outputs  # Its scores are log-probabilities, without the length penalty.
    ancestry: Array
    finished: Outputs
    cache: Any


def _take(tree: Any, chosen: Int[Array, "batch k"]) -> Any:
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, chosen), tree)


def _candidates(
    logits: Float[Array, "batch beams vocab"], scores: Float[Array, "batch beams"], count: int
) -> tuple[Array, Array, Array]:
    """The best continuations: their log-probabilities, beams and tokens.

    They lie in the chunks with the highest maxima, and finding those is much cheaper than
    a top-k over all logits.
    """
    rows, beams, vocab = logits.shape
    logits = jnp.pad(logits, ((0, 0), (0, 0), (0, -vocab % _CHUNK)), constant_values=-jnp.inf)
    chunks = logits.reshape(rows, beams, -1, _CHUNK)
    per_beam, peaks = chunks.shape[2], chunks.max(-1)
    top = peaks.max(-1)
    offsets = scores - top - jnp.log(jnp.exp(logits - top[..., None]).sum(-1))
    peaks = (peaks + offsets[..., None]).reshape(rows, -1)
    _, best = jax.lax.top_k(peaks, min(count, peaks.shape[1]))
    values = _take(chunks.reshape(rows, -1, _CHUNK), best)
    values += _take(offsets, best // per_beam)[..., None]
    values, at = jax.lax.top_k(values.reshape(rows, -1), count)
    chunk = _take(best, at // _CHUNK)
    return values, chunk // per_beam, chunk % per_beam * _CHUNK + at % _CHUNK


def _best(outputs: Outputs, more: Outputs, count: int, rank: Array | None = None) -> Outputs:
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), outputs, more)
    return _take(both, jax.lax.top_k(both.scores if rank is None else rank, count)[1])


def beam_search(
    step: Step,
    cache: Any,
    caps: Int[Array, " batch"],
    length: int,
    eos_id: int,
    beams: int,
    alpha: float,
    n_best: int = 1,
) -> Outputs:
    """Row b gets at most `caps[b] <= length` tokens, and never depends on the other rows."""
    rows = len(caps)

    def empty(count: int) -> Outputs:
        zeros = jnp.zeros((rows, count, length), jnp.int32)
        return Outputs(zeros, zeros[..., 0], jnp.full((rows, count), -jnp.inf))

    def searching(state: _State) -> Array:
        # No live hypothesis can score more than its log-probability at the mildest penalty.
        bound = state.live.scores[:, 0] / length_penalty(caps, alpha)
        return (state.position < caps) & (bound > state.finished.scores[:, -1])

    def extend(state: _State) -> _State:
        at, live = state.position, state.live
        here = jnp.arange(length) == at
        ancestry = jnp.where(here, jnp.arange(beams)[:, None], state.ancestry)
        logits, cache = step(live.tokens[:, :, jnp.maximum(at - 1, 0)], at, ancestry, state.cache)
        # Each beam has one ending, so twice as many candidates leave enough that go on.
        scores, parents, tokens = _candidates(logits, live.scores, 2 * beams)
        ends = tokens == eos_id
        tokens = jnp.where(here, tokens[..., None], _take(live.tokens, parents))
        lengths = jnp.full_like(parents, at)

        ended = jnp.where(ends, scores / length_penalty(at + 1, alpha), -jnp.inf)
        finished = _best(state.finished, Outputs(tokens, lengths, ended), n_best)
        scores, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), beams)
        live = Outputs(*_take((tokens, lengths + 1), kept), scores)

        active = searching(state)
        live, finished = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where)(active, new, old),
            (live, finished),
            (state.live, state.finished),
        )
        return _State(at + 1, live, _take(ancestry, _take(parents, kept)), finished, cache)

    live = empty(beams)
    live = live._replace(scores=live.scores.at[:, 0].set(0))
    start = _State(jnp.int32(0), live, live.tokens, empty(n_best), cache)
    _, live, _, finished, _ = jax.lax.while_loop(lambda s: searching(s).any(), extend, start)

    # Hypotheses that ran into the cap fill the places that no finished one took.
    live = live._replace(scores=live.scores / length_penalty(live.lengths, alpha))
    rank = jnp.concatenate([jnp.where(finished.scores > -jnp.inf, 1, -jnp.inf), live.scores], 1)
    return _best(finished, live, n_best, rank)
