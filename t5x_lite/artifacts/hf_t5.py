"""T5 in transformers' terms: its config, the names of its weights, its tokenizer's settings."""

from typing import Any

from t5x_lite.artifacts.artifact import Artifact, Weights
from t5x_lite.config import Config, defaults
from t5x_lite.errors import UserError
from t5x_lite.models.shape import Shape

# `feed_forward_proj`: the activation, and whether it gates.
_FEED_FORWARD = {
    "relu": ("relu", False),
    "gelu": ("gelu", False),
    "gated-relu": ("relu", True),
    "gated-gelu": ("gelu_tanh", True),
}
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "mlp_size": "d_ff",
    "heads": "num_heads",
    "head_size": "d_kv",
    "layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "relative_buckets": "relative_attention_num_buckets",
    "relative_distance": "relative_attention_max_distance",
}


def read_shape(theirs: dict[str, Any]) -> Shape:
    implied = {
        "num_decoder_layers": theirs["num_layers"],
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
    }
    sizes: dict[str, Any] = {
        ours: int(theirs.get(key) or implied[key]) for ours, key in _KEYS.items()
    }
    activation, gated = _FEED_FORWARD[theirs.get("feed_forward_proj", "relu")]
    return Shape(
        "t5",
        activation=activation,
        gated=gated,
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-6),
        # transformers 5 saves every T5 as tied, and tells the two kinds apart by the scaling.
        tied_logits=theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True)),
        **sizes,
    )


def read_task(theirs: dict[str, Any], shape: Shape) -> tuple[Config, tuple[str, ...]]:
    config = defaults("translation")
    config.decode.max_source_length = 512
    config.data.source_prefix = theirs.get("prefix") or ""
    return config, ()


def weight_names(shape: Shape) -> dict[str, str]:
    """Ours: theirs."""
    names = {"tokens/embedding": "shared"}
    if not shape.tied_logits:
        names["logits/embedding"] = "lm_head"
    attention = {"query": "q", "key": "k", "value": "v", "out": "o"}
    mlp = {"down": "wo"} | ({"gate": "wi_0", "up": "wi_1"} if shape.gated else {"up": "wi"})
    parts = [
        ("attention", "SelfAttention", attention),
        ("cross_attention", "EncDecAttention", attention),
        ("mlp", "DenseReluDense", mlp),
    ]
    stacks = [("encoder", shape.layers, parts[::2]), ("decoder", shape.decoder_layers, parts)]
    for stack, count, sublayers in stacks:
        names[f"{stack}_norm/scale"] = f"{stack}.final_layer_norm"
        first = f"{stack}.block.0.layer.0.SelfAttention"
        names[f"{stack}_positions/embedding"] = f"{first}.relative_attention_bias"
        for index in range(count):
            for place, (part, module, matrices) in enumerate(sublayers):
                ours, theirs = f"{stack}_{index}/{part}", f"{stack}.block.{index}.layer.{place}"
                names[f"{ours}_norm/scale"] = f"{theirs}.layer_norm"
                for matrix, name in matrices.items():
                    names[f"{ours}/{matrix}/kernel"] = f"{theirs}.{module}.{name}"
    return {ours: f"{theirs}.weight" for ours, theirs in names.items()}


def usual_name(name: str) -> str:
    """A file may keep the shared table under any of its three names."""
    return "shared.weight" if name.endswith("coder.embed_tokens.weight") else name


def write_configs(model: Artifact, weights: Weights) -> tuple[dict[str, Any], dict[str, Any]]:
    """`config.json` and `tokenizer_config.json`."""
    shape, vocab = model.shape, model.vocab
    if vocab is None or (vocab.kind, vocab.pad_id, vocab.eos_id) != ("sentencepiece", 0, 1):
        raise UserError("transformers' T5 needs SentencePiece, with padding id 0 and end id 1.")
    kind = (shape.activation, shape.gated)
    theirs: dict[str, Any] = {key: getattr(shape, ours) for ours, key in _KEYS.items()}
    theirs |= {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "feed_forward_proj": next(key for key, ours in _FEED_FORWARD.items() if ours == kind),
        "layer_norm_epsilon": shape.norm_epsilon,
        "tie_word_embeddings": shape.tied_logits,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "prefix": model.config.data.source_prefix or None,
    }
    sentinels = 100 if shape.vocab_size - vocab.size >= 100 else 0
    return theirs, {"tokenizer_class": "T5Tokenizer", "extra_ids": sentinels}
