"""ModernBERT (Warner et al. 2024): rotary positions, gated layers, and mostly local attention."""

import flax.linen as nn
import jax.numpy as jnp

from t5x_lite.config.keys.key import NEW_MODEL, Key
from t5x_lite.config.shape import Style
from t5x_lite.errors import UserError
from t5x_lite.models.family import Encoder, Packed, Slots
from t5x_lite.models.layers import (
    ACTIVATIONS,
    WHOLE,
    Block,
    Columns,
    Context,
    Dense,
    Embedding,
    Hidden,
    Layer,
    Norm,
    token_table,
)
from t5x_lite.models.positions import rotary_angles
from t5x_lite.models.stack import Stack
from t5x_lite.ops.attention import Visible, segment_mask
from t5x_lite.ops.dropout import Seed
from t5x_lite.ops.products import einsum


class FirstBlock(Block):
    """Its input has just been normalised, so its attention has no norm."""

    def _sublayer_input(self, x: Hidden, norm: Norm) -> Hidden:
        return x if norm is self.attention_norm else norm(x)


class Head(Layer):
    """The pretrained layer through which every task's head reads the hidden states."""

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        shape, options, extras = self.shape, self.options, self.shape.extras
        x = Dense(shape, options, shape.hidden_size, extras["head_bias"], WHOLE, name="dense")(x)
        return Norm(shape, options, name="norm")(ACTIVATIONS[extras["head_activation"]](x))


class ModernBert(Encoder):
    style = Style(
        activation="gelu",
        norm_epsilon=1e-5,
        mlp_bias=False,
        positions="rotary",
        initializer="truncated",
        gated=True,
        norm_bias=False,
        extras={
            "global_every": 3,  # Layers 0, 3, 6... see the whole text.
            "window": 64,  # The others see this many tokens to either side.
            "global_rotary_base": 160_000.0,  # The local layers use `shape.rotary_base`.
            "pooling": "mean",  # Or cls.
            "head_activation": "gelu",
            "head_bias": False,
        },
    )
    keys = {
        "model.window": Key(
            64,
            "The tokens to either side that a local layer attends to.",
            low=1,
            before=64,
            when=NEW_MODEL,
        )
    }
    optional = ("head",)

    def setup(self) -> None:
        super().setup()
        shape, options = self.shape, self.options
        if shape.positions != "rotary" or not shape.norm_first:
            raise UserError(
                "modernbert has rotary positions and pre-norm layers. To choose model.positions "
                "or model.norm_first, use model.architecture=bert."
            )
        self.tokens, self.logits = token_table(shape, options), token_table(shape, options)
        self.embedding_norm = Norm(shape, options)
        self.encoder = Stack(shape, options, shape.layers, self.block, FirstBlock)
        self.head = Head(shape, options)

    def output_table(self) -> Embedding:
        return self.tokens if self.shape.tied_logits else self.logits

    def __call__(self, inputs: Packed, columns: Columns | None = None, seed: Seed = None) -> Hidden:
        shape, extras, segments = self.shape, self.shape.extras, inputs["segments"]

        def context(window: int | None, base: float) -> Context:
            rotation = rotary_angles(inputs["positions"], shape.head_size, base)
            return Context(Visible(segments, segments, window=window), seed, rotation=rotation)

        near = context(extras["window"], shape.rotary_base)
        everywhere = context(None, extras["global_rotary_base"])
        x = self.embedding_norm(self.tokens(inputs["tokens"]))
        x = self.drop(self.record("embedded", x), seed, "inputs")
        contexts = [everywhere] + [near] * (extras["global_every"] - 1)
        x, _ = self.encoder(x, contexts, columns=columns)
        return self.record("encoded", x)

    def per_token(
        self, inputs: Packed, columns: Columns | None = None, seed: Seed = None
    ) -> Hidden:
        return self.head(self(inputs, columns, seed))

    def pool(self, inputs: Packed, starts: Columns, seed: Seed = None) -> Slots:
        if self.shape.extras["pooling"] == "cls":
            return self.per_token(inputs, starts, seed)
        x, segments = self(inputs, None, seed), inputs["segments"]
        own = segment_mask(jnp.take_along_axis(segments, starts, axis=1, mode="clip"), segments)
        sums = einsum("bsl,bld->bsd", own.astype(x.dtype), x, jnp.float32)
        return self.head(sums / own.sum(-1, keepdims=True))

    @property
    def masked_lm_activation(self) -> None:
        return None
