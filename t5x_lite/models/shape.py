"""What a model is (`Shape`, stored with its weights) and how it is run (`Options`)."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """What tells one architecture's layers from another's."""

    activation: str
    norm_epsilon: float
    norm_first: bool = True
    rms_norm: bool = False
    attention_bias: bool = False
    mlp_bias: bool = True
    scale_queries: bool = True
    mlp_dropout: bool = True


STYLES = {
    "transformer": Style("relu", 1e-6),
    "t5": Style("relu", 1e-6, rms_norm=True, mlp_bias=False, scale_queries=False),
    "bert": Style("gelu", 1e-12, norm_first=False, attention_bias=True, mlp_dropout=False),
}


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    head_size: int
    layers: int
    activation: str  # relu, gelu (exact) or gelu_tanh
    norm_epsilon: float
    decoder_layers: int = 0
    gated: bool = False
    tied_logits: bool = True
    max_positions: int = 512  # BERT
    token_types: int = 2  # BERT
    relative_buckets: int = 32  # T5
    relative_distance: int = 128  # T5

    @property
    def style(self) -> Style:
        return STYLES[self.architecture]

    @property
    def padded_vocab_size(self) -> int:
        """The same on every mesh, so that a checkpoint opens on any."""
        return -(-self.vocab_size // 128) * 128


@dataclass(frozen=True)
class Options:
    dtype: str = "float32"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    remat: bool = False
