"""Reads our work directories and exports, and writes the config.json that describes both."""

import dataclasses
import hashlib
import logging
from typing import Any

import numpy as np

from t5x_lite import config as configs
from t5x_lite import parts, vocab
from t5x_lite.artifact import VOCAB_TABLES, Artifact, Weights
from t5x_lite.config.shape import Shape
from t5x_lite.errors import UserError
from t5x_lite.io import files, vocab_files
from t5x_lite.runs.storage import checkpoints, checksums, tensors

log = logging.getLogger(__name__)
# Version 1 has no checksums, 2 no `branch_scale` or CTranslate2 export, and 3 no decoder-only
# models, language tags, shortlists or ONNX export. What they lack has a default, so one reader
# serves all.
FORMAT_VERSION = 4
RECORD = "config.json"
KEPT = "kept.safetensors"  # Weights of `init_from` that a run hands on, even if it never uses them.
_RESTORE = "Put back the file as it was written, from a copy."


def read_record(folder: files.Path) -> dict[str, Any] | None:
    """Returns the checked content of a folder's config.json, or None if we did not write it."""
    record = files.read_json(folder / RECORD) if (folder / RECORD).exists() else None
    if not isinstance(record, dict) or not (
        "format_version" in record or {"shape", "vocab"} <= set(record)
    ):
        return None
    if "format_version" not in record:
        raise UserError(f"{folder / RECORD} is damaged: it lacks 'format_version'. {_RESTORE}")
    if record["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{folder / RECORD} has format version {record['format_version']}, and this t5x_lite "
            f"reads up to version {FORMAT_VERSION}. Upgrade t5x_lite."
        )
    remedy = f'{_RESTORE} If the edit is yours, delete the line that begins "checksum":'
    record = checksums.unsealed(record, folder / RECORD, remedy)
    try:
        config, shape = _portable(record["config"]), Shape.from_stored(record["shape"])
        if not isinstance(record["labels"], list):
            raise ValueError("its labels are no list")
        if parts.is_outside(shape.architecture) and shape.architecture != config.model.architecture:
            raise ValueError("its shape and its config name different architectures")
        if record["vocab"] and record["vocab"]["kind"] not in vocab.KINDS:
            raise ValueError(f"no vocabulary is of the kind {record['vocab']['kind']!r}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{folder / RECORD} is damaged: {problem}. {_RESTORE}") from None
    return record


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_record(folder: files.Path, model: Artifact, **provenance: Any) -> None:
    """Writes the vocabulary and then config.json, whose presence marks the folder complete."""
    words = model.vocab
    if words:
        files.write(folder / words.filename, words.serialize())
    record = {
        "format_version": FORMAT_VERSION,
        "config": model.config.to_dict(),
        "shape": dataclasses.asdict(model.shape),
        "labels": model.labels,
        "vocab": words and {"kind": words.kind, **words.options},
        "vocab_sha256": words and _digest(words.serialize()),
        "holds_out": not model.config.data.eval if model.holds_out is None else model.holds_out,
    }
    files.write_json(folder / RECORD, checksums.sealed(record | provenance))


def record_tuned(folder: files.Path, tuned: dict[str, Any]) -> None:
    """Saves config values that evaluation chose. They apply to the MODEL, not to resuming."""
    record = read_record(folder) or {}
    files.write_json(folder / RECORD, checksums.sealed(record | {"tuned": tuned}))


def _portable(saved: dict[str, Any]) -> configs.Config:
    """Rebuilds a saved config without the settings of the machines that it ran on."""
    config = configs.from_dict({k: v for k, v in saved.items() if k not in ("mesh", "hosts")})
    config.data.cache_dir = ""
    if config.model.attention == "fused":
        config.model.attention = "auto"
    return config


def _check_vocab(file: files.Path, words: vocab.Vocab, record: dict[str, Any]) -> None:
    if digest := record.get("vocab_sha256"):
        # The serialised form still matches if only the file's line ends have changed.
        if digest not in (_digest(file.read_bytes()), _digest(words.serialize())):
            raise UserError(
                f"{file} is damaged or was edited: it does not match its checksum in {RECORD}. "
                + _RESTORE
            )
        return
    # Format 1 tells only the size, and a published model's table may have rows to spare.
    rows = record["shape"]["vocab_size"]
    trained_here = record.get("weights", "step").startswith(("step", "avg"))
    exact = trained_here and not record["config"].get("init_from")
    problem = f"{file} has {words.size} entries, and its model has {rows}."
    if words.size > rows or (exact and words.size < rows):
        raise UserError(f"{problem} It is damaged or was edited. {_RESTORE}")
    if words.size < rows and isinstance(words, vocab.WordPiece | vocab.Subwords):
        raise UserError(
            f"{problem} If it has lost lines, put it back from a copy. If it is whole, because "
            f"the model was published with rows to spare, add this to {RECORD}: "
            f'"vocab_sha256": "{_digest(words.serialize())}"'
        )


def describe(folder: files.Path, record: dict[str, Any]) -> Artifact:
    """Returns the model that a record describes, without its weights."""

    def read_vocab() -> vocab.Vocab | None:
        if not record["vocab"]:
            return None
        options = dict(record["vocab"])
        kind = vocab.KINDS[options.pop("kind")]
        try:
            words = vocab_files.READERS[kind.kind](folder / kind.filename, **options)
        except TypeError as error:
            raise UserError(f"{folder / RECORD} is damaged: {error}. {_RESTORE}") from None
        _check_vocab(folder / kind.filename, words, record)
        return words

    shape, labels = Shape.from_stored(record["shape"]), tuple(record["labels"])
    config = _portable(record["config"])
    holds_out = record.get("holds_out", not config.data.eval)
    return Artifact(str(folder), config, shape, labels, read_vocab, holds_out=holds_out)


def _read_checked(file: files.Path, stored: dict[str, int] | None) -> dict[str, np.ndarray]:
    arrays = tensors.read(file)
    if stored and (problem := checksums.mismatch(checksums.of(arrays), stored)):
        raise UserError(f"{file} is damaged: {problem}. {_RESTORE}")
    return arrays


def refuse_other_checkpoints(export: Artifact, checkpoint: str | None) -> None:
    if checkpoint not in (None, "latest", export.config.eval.checkpoint):
        raise UserError(f"{export.name} is an export: it has no checkpoint {checkpoint!r}.")


def read(folder: files.Path, record: dict[str, Any], checkpoint: str | None) -> Artifact:
    model = describe(folder, record)
    if tuned := record.get("tuned"):
        model.config = configs.from_dict(configs.flatten(model.config) | tuned)
    if (folder / tensors.FILENAME).exists() and not (folder / checkpoints.FOLDER).exists():
        refuse_other_checkpoints(model, checkpoint)
        sums = record.get("weight_checksums")
        model.read_weights = lambda: Weights(_read_checked(folder / tensors.FILENAME, sums))
        model.version = "export"
        return model
    steps = checkpoints.resolve(
        folder, checkpoint or model.config.eval.checkpoint, bool(checkpoint)
    )
    if not checkpoint:  # An earlier step is an old best checkpoint, which would spoil the average.
        steps = steps[-model.config.train.keep_checkpoints :]

    def read_weights() -> Weights:
        if len(steps) > 1:
            log.info("Averaging the checkpoints of steps %s", ", ".join(map(str, steps)))
        arrays = checkpoints.average(folder, steps)
        if (kept := record.get("kept_checksums")) and kept.keys() - arrays.keys():
            arrays = _read_checked(folder / KEPT, kept) | arrays
        tables = {name: arrays[name] for name in VOCAB_TABLES if name in arrays}
        return Weights(arrays | {name: x[: model.shape.vocab_size] for name, x in tables.items()})

    model.read_weights = read_weights
    model.version = f"step-{steps[-1]}" if len(steps) == 1 else f"avg-{steps[0]}-{steps[-1]}"
    return model


def write(folder: files.Path, model: Artifact, weights: Weights) -> None:
    tensors.write(folder / tensors.FILENAME, weights.arrays)
    sums = checksums.of(weights.arrays)
    write_record(folder, model, weights=model.version, weight_checksums=sums)
