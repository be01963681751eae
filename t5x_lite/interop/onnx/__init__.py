"""Reads and writes ONNX exports of encoders: our config and vocabulary, beside one graph."""

import hashlib
from typing import Any, NamedTuple

from t5x_lite import parts
from t5x_lite.artifact import Artifact, Engine
from t5x_lite.errors import UserError, import_extra
from t5x_lite.io import files
from t5x_lite.runs.storage import engine_exports, native

NAME, ENTRY, GRAPH = "ONNX", "onnx", "model.onnx"  # `ENTRY` is in our config.json.
# The graph's inputs, as transformers names them, and our names for them.
INPUTS = {"input_ids": "tokens", "attention_mask": "segments", "token_type_ids": "types"}


class Head(NamedTuple):
    method: str  # Of the task's module.
    output: str  # Its name in the graph.
    per_token: bool


HEADS = {
    "classification": Head("classify", "logits", False),
    "tagging": Head("tag_logits", "logits", True),
    "question_answering": Head("span_logits", "logits", True),
    "embedding": Head("vectors", "embedding", False),
}


def library(module: str) -> Any:
    return import_extra(module, "onnx", "An ONNX export")


def _built_in(model: Artifact) -> dict[str, Any]:
    """Returns the keys that the graph follows, and so cannot change after the export."""
    config = model.config
    pooling = config.to_dict().get("embedding", {}).get("pooling", "mean")
    return {"task": config.task, "embedding.pooling": pooling}


def write(folder: files.Path, model: Artifact, graph: bytes, quantize: str | None) -> None:
    files.write(folder / GRAPH, graph)
    entry = {"quantization": quantize, "sha256": {GRAPH: hashlib.sha256(graph).hexdigest()}}
    native.write_record(folder, model, weights=model.version, **{ENTRY: entry})


def read(folder: files.Path, record: dict[str, Any], checkpoint: str | None) -> Artifact:
    model = native.describe(folder, record)
    with engine_exports.entry_of(folder, record, ENTRY) as entry:
        quantization, digests = entry["quantization"], {GRAPH: entry["sha256"][GRAPH]}
    read_files = engine_exports.file_reader(folder, digests)
    published = record.get("weights") == "initial"
    engine = Engine(NAME, read_files, quantization, fixed=_built_in(model), published=published)
    return engine_exports.with_engine(model, engine, checkpoint)


def check_config(model: Artifact) -> None:
    """Refuses the overrides that a finished graph cannot follow."""
    assert model.engine
    for key, value in _built_in(model).items():
        if value != model.engine.fixed[key]:
            raise model.refusal(f"run with {key}={value}")


def check(model: Artifact) -> None:
    """Refuses a model that cannot be exported."""
    if model.config.task not in HEADS:
        raise UserError(
            f"--format=onnx is for the tasks {', '.join(HEADS)}, and {model.name} is a "
            f"{model.config.task} model. For a translator, use --format=ctranslate2."
        )
    for family in (model.shape.architecture, model.config.model.architecture):
        if parts.is_outside(family):  # Converting it would run code that the model's files name.
            raise UserError(f"--format=onnx is for the built-in families, and not for {family}.")
    for module in ("onnxruntime", "jax2onnx"):
        library(module)
