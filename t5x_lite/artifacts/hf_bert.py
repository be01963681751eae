"""BERT in transformers' terms: its config, the names of its weights, its tokenizer's settings."""

import re
from typing import Any

from t5x_lite.artifacts.artifact import Artifact, Weights, numbered_labels
from t5x_lite.config import Config, defaults
from t5x_lite.errors import UserError
from t5x_lite.models.shape import Shape

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "heads": "num_attention_heads",
    "layers": "num_hidden_layers",
    "max_positions": "max_position_embeddings",
    "token_types": "type_vocab_size",
}
_TOP = {
    "embedding_norm": "bert.embeddings.LayerNorm",
    "pooler": "bert.pooler.dense",
    "masked_lm/dense": "cls.predictions.transform.dense",
    "masked_lm/norm": "cls.predictions.transform.LayerNorm",
    "next_sentence": "cls.seq_relationship",
    "classifier": "classifier",
}
_LAYER = {
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def read_shape(theirs: dict[str, Any]) -> Shape:
    if theirs.get("position_embedding_type", "absolute") != "absolute" or theirs.get("is_decoder"):
        raise UserError("Only BERT encoders with absolute positions are supported.")
    if not theirs.get("tie_word_embeddings", True):
        raise UserError("Only BERTs whose masked-LM head shares the embeddings are supported.")
    sizes: dict[str, Any] = {ours: int(theirs[key]) for ours, key in _KEYS.items()}
    return Shape(
        "bert",
        head_size=sizes["hidden_size"] // sizes["heads"],
        activation=ACTIVATIONS[theirs.get("hidden_act", "gelu")],
        norm_epsilon=theirs.get("layer_norm_eps", 1e-12),
        **sizes,
    )


def read_task(theirs: dict[str, Any], shape: Shape) -> tuple[Config, tuple[str, ...]]:
    """The settings to run the model with, and its labels."""
    classifies = "BertForSequenceClassification" in (theirs.get("architectures") or ())
    config = defaults("classification" if classifies else "masked_lm")
    config.data.max_length = shape.max_positions
    if not classifies:
        return config, ()
    names = theirs.get("id2label") or {}
    labels = tuple(names[key] for key in sorted(names, key=int))
    labels = labels or numbered_labels(theirs.get("num_labels", 2))
    config.data.regression = len(labels) == 1
    return config, () if config.data.regression else labels


def weight_names(shape: Shape) -> dict[str, str]:
    """Ours: theirs."""
    layers = dict(_TOP)
    for index in range(shape.layers):
        for ours, theirs in _LAYER.items():
            layers[f"encoder_{index}/{ours}"] = f"bert.encoder.layer.{index}.{theirs}"
    names = {
        "tokens/embedding": "bert.embeddings.word_embeddings.weight",
        "positions/embedding": "bert.embeddings.position_embeddings.weight",
        "types/embedding": "bert.embeddings.token_type_embeddings.weight",
        "masked_lm/vocab_bias": "cls.predictions.bias",
    }
    for ours, theirs in layers.items():
        names[f"{ours}/{'scale' if ours.endswith('norm') else 'kernel'}"] = f"{theirs}.weight"
        names[f"{ours}/bias"] = f"{theirs}.bias"
    return names


def usual_name(name: str) -> str:
    """Older files say gamma and beta, and those of a bare encoder have no prefix."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    return re.sub(r"^(embeddings|encoder|pooler)\.", r"bert.\1.", name)


def write_configs(model: Artifact, weights: Weights) -> tuple[dict[str, Any], dict[str, Any]]:
    """`config.json` and `tokenizer_config.json`."""
    shape = model.shape
    theirs: dict[str, Any] = {key: getattr(shape, ours) for ours, key in _KEYS.items()}
    theirs |= {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        "hidden_act": next(key for key, ours in ACTIVATIONS.items() if ours == shape.activation),
        "layer_norm_eps": shape.norm_epsilon,
        "pad_token_id": model.vocab.pad_id if model.vocab else 0,
    }
    if model.config.task == "classification":
        labels = model.labels or ("score",)
        theirs |= {
            "architectures": ["BertForSequenceClassification"],
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
            "problem_type": "single_label_classification" if model.labels else "regression",
        }
    elif "next_sentence/kernel" in weights.arrays:
        theirs["architectures"] = ["BertForPreTraining"]
    options = model.vocab.options if model.vocab else {}
    return theirs, {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": options.get("lowercase"),
        "strip_accents": options.get("strip_accents"),
        "model_max_length": shape.max_positions,
    }
