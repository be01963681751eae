"""Greedy decoding and sampling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from t5x_lite.decoding.search import Outputs, Split, Step, length_penalty, run


class _State(NamedTuple):
    caps: Array
    seeds: Array
    active: Array
    outputs: Outputs
    cache: Any


def sample(
    step: Step,
    cache: Any,
    caps: Int[Array, " batch"],
    length: int,
    eos_id: int,
    seeds: UInt32[Array, " batch"],
    temperature: float = 0.0,
    top_k: int = 0,
    alpha: float = 0.0,
    count: int = 1,
    split: Split | None = None,
) -> Outputs:
    """`count` independent outputs a row, drawn from that row's seed. Temperature 0 is greedy."""
    size = (len(caps), count)

    def draw(seed: Array, logits: Array, position: Array) -> Array:
        if top_k:
            least = jax.lax.top_k(logits, min(top_k, logits.shape[-1]))[0][:, -1:]
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        key = jax.random.fold_in(jax.random.key(seed), position)
        return jax.random.categorical(key, logits / temperature)

    def extend(at: Array, state: _State, cached: int) -> _State:
        caps, seeds, active, (tokens, lengths, scores), cache = state
        ancestry = jnp.broadcast_to(jnp.arange(count)[:, None], (*active.shape, cached))
        logits, cache = step(tokens[:, :, jnp.maximum(at - 1, 0)], at, ancestry, cache)
        new = jax.vmap(draw, (0, 0, None))(seeds, logits, at) if temperature else logits.argmax(-1)
        chosen = jnp.take_along_axis(logits, new[..., None], axis=-1)[..., 0]
        scores += jnp.where(active, chosen - jax.nn.logsumexp(logits, axis=-1), 0)
        tokens = tokens.at[:, :, at].set(jnp.where(active, new, 0))
        active &= new != eos_id
        outputs = Outputs(tokens, lengths + active, scores)
        return _State(caps, seeds, active & (at + 1 < caps[:, None]), outputs, cache)

    empty = Outputs(jnp.zeros((*size, length), int), jnp.zeros(size, int), jnp.zeros(size))
    start = _State(caps, seeds, jnp.broadcast_to(caps[:, None] > 0, size), empty, cache)
    outputs = run(extend, lambda _, state: state.active.any(1), start, length, split).outputs
    scores = outputs.scores / length_penalty(jnp.minimum(outputs.lengths + 1, caps[:, None]), alpha)
    order = jnp.argsort(-scores, axis=1)
    take = jax.vmap(lambda row, at: row[at])
    return Outputs(take(outputs.tokens, order), take(outputs.lengths, order), take(scores, order))
