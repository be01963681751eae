"""The loss of a tagger: cross-entropy at the first token of each word."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from t5x_lite.inference.runner import Batch, Params
from t5x_lite.models.heads import Tagger
from t5x_lite.ops.dropout import Seed
from t5x_lite.tasks.objective import Objective, Sums


@dataclass(eq=False, repr=False)
class TaggingObjective(Objective):
    labels: tuple[str, ...] = ()

    def build(self) -> Tagger:
        return Tagger(self.shape, self.options, self.family, outputs=len(self.labels))

    def logits(self, params: Params, inputs: Batch) -> Float[Array, "rows length tags"]:
        return self.apply(params, inputs, method="tag_logits")

    def sums(self, module: Any, batch: Batch, seed: Seed) -> Sums:
        logits = module.tag_logits(batch["inputs"], seed)
        sums = self.label_sums(logits, batch["tags"], batch["weights"], seed)
        return sums | {"tokens": (batch["inputs"]["segments"] > 0).sum(dtype=jnp.float32)}
