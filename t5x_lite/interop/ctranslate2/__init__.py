"""Reads and writes CTranslate2 exports: our config and vocabulary, beside its own folder."""

import hashlib
import pathlib
import re
import tempfile
from typing import Any

from t5x_lite.artifact import Artifact, Engine, Weights
from t5x_lite.errors import UserError, import_extra
from t5x_lite.interop.ctranslate2 import spec as ct2_spec
from t5x_lite.interop.ctranslate2.shortlist import Direction, Shortlist
from t5x_lite.io import files
from t5x_lite.runs.storage import engine_exports, native

FOLDER = "ctranslate2"  # The subfolder, and the entry for it in our config.json.
CONFIG, TOKENS, WEIGHTS = "config.json", "shared_vocabulary.json", "model.bin"  # In that folder.
VMAP = "vmap.txt"  # Its name for a shortlist.
_SINUSOIDS = 1024  # The least number of positions that an export holds.


def library(module: str = "ctranslate2") -> Any:
    return import_extra(module, "ctranslate2", "A CTranslate2 export")


def check(model: Artifact) -> None:
    ct2_spec.check(model.shape)
    if model.config.task not in ("translation", "span_corruption"):
        raise UserError(
            f"CTranslate2 cannot run the task {model.config.task}. If that differs from "
            "translation only in how it trains, add --config.task=translation."
        )
    if model.vocab is None:
        raise UserError(f"{model.name} has no vocabulary. Give one with --config.vocab.path.")
    library()


def _token_names(model: Artifact, for_vmap: bool) -> list[str]:
    """CTranslate2 takes tokens by name, so each row of the table needs one of its own."""
    assert model.vocab
    names: dict[str, None] = {}
    for token in range(model.shape.vocab_size):
        name = model.vocab.piece(token) if token < model.vocab.size else ""
        if for_vmap and re.search("[ \t\r\n]", name):  # These separate the names in that file.
            name = ""
        while not name or name in names:
            name += f"<{token}>"
        names[name] = None
    return list(names)


def write(
    folder: files.Path,
    model: Artifact,
    weights: Weights,
    quantize: str | None = None,
    positions: int = 0,
    shortlist: Shortlist | None = None,
) -> None:
    """Writes a model that passed `check`, with room for at least `positions` positions."""
    assert model.vocab
    length, names = max(positions, _SINUSOIDS), _token_names(model, bool(shortlist))
    specs = library("ctranslate2.specs")
    spec = ct2_spec.build(specs, model.shape, weights.arrays, length, quantize == "int8")
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    start = model.config.decode.start_token
    spec.config.decoder_start_token = names[model.shape.start_token if start is None else start]
    spec.config.eos_token = names[model.vocab.eos_id]
    spec.config.unk_token = names[max(model.vocab.unk_id, 0)]  # It would add one that it lacks.
    spec.validate()
    spec.optimize()  # Stores equal arrays once.
    digests = {}
    with tempfile.TemporaryDirectory() as scratch:  # It cannot write to a bucket.
        spec.save(scratch)
        if shortlist:
            pathlib.Path(scratch, VMAP).write_bytes(shortlist.vmap(names).encode())
        for file in sorted(pathlib.Path(scratch).iterdir()):
            digests[file.name] = hashlib.sha256(content := file.read_bytes()).hexdigest()
            files.write(folder / FOLDER / file.name, content)
    entry: dict[str, Any] = {
        "quantization": quantize,
        "positions": length if ct2_spec.has_sinusoids(model.shape) else None,
        "sha256": digests,
    }
    if shortlist:
        entry["shortlist"] = [direction._asdict() for direction in shortlist.directions]
    native.write_record(folder, model, weights=model.version, **{FOLDER: entry})


def read(folder: files.Path, record: dict[str, Any], checkpoint: str | None) -> Artifact:
    model = native.describe(folder, record)
    with engine_exports.entry_of(folder, record, FOLDER) as entry:
        quantization, positions = entry["quantization"], entry["positions"]
        shortlisted = [Direction(**fields) for fields in entry.get("shortlist", ())]
        names = [CONFIG, TOKENS, WEIGHTS, *([VMAP] if shortlisted else [])]
        digests = {name: entry["sha256"][name] for name in names}
    read_files = engine_exports.file_reader(folder / FOLDER, digests)
    engine = Engine("CTranslate2", read_files, quantization, positions, shortlisted)
    return engine_exports.with_engine(model, engine, checkpoint)
