"""What beam search and sampling have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

# (last tokens [batch, beams], position, ancestry [batch, beams, length], cache)
#   -> (logits [batch, beams, vocab], cache)
# The last token is 0 at position 0. `ancestry[b, k, t]` is the beam that computed position t of
# what is now beam k, so that a cache need never be reordered.
Step = Callable[[Array, Array, Array, Any], tuple[Array, Any]]


class Outputs(NamedTuple):
    """Best first. An output that its length cap cut short has no end token."""

    tokens: Int[Array, "batch n length"]
    lengths: Int[Array, "batch n"]  # Without the end token.
    scores: Float[Array, "batch n"]  # -inf where there are fewer than n outputs.


def length_penalty(length: Array, alpha: float) -> Array:
    return ((5 + length) / 6) ** alpha
