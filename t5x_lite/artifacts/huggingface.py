"""Hugging Face folders and hub names, in and out, without PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from t5x_lite import files
from t5x_lite.artifacts import hf_bert, hf_t5, tensors
from t5x_lite.artifacts.artifact import Artifact, Weights
from t5x_lite.errors import UserError
from t5x_lite.vocab import SentencePiece, Vocab, WordPiece

Fetch = Callable[[str], files.Path | None]  # A file of the model, if it has that file.
_SETTINGS = "tokenizer_config.json"
_FAMILIES: dict[str, Any] = {"bert": hf_bert, "t5": hf_t5}


def from_folder(folder: files.Path) -> Fetch:
    return lambda name: folder / name if (folder / name).exists() else None


def from_hub(repository: str) -> Fetch:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    @functools.cache
    def fetch(name: str) -> files.Path | None:
        try:
            return files.Path(huggingface_hub.hf_hub_download(repository, name))
        except Exception as error:  # The hub passes on the errors of its HTTP client.
            unreachable = isinstance(error, LocalEntryNotFoundError)
            # Offline, or through a mirror, a file that does not exist looks unreachable. Without
            # this one, casing is read off the vocabulary.
            if isinstance(error, EntryNotFoundError) and (not unreachable or name == _SETTINGS):
                return None
            raise UserError(
                f"{repository!r} is no work directory, export or checkpoint here, and Hugging "
                f"Face did not give its {name}: {str(error).strip().splitlines()[0]}"
            ) from None

    return fetch


def _read_vocab(fetch: Fetch, architecture: str) -> Vocab | None:
    if architecture == "t5":
        file = fetch("spiece.model")
        return SentencePiece.read(file) if file else None
    file = fetch(_SETTINGS)
    settings = files.read_json(file) if file else {}
    options = {
        "lowercase": settings.get("do_lower_case"),
        "strip_accents": settings.get("strip_accents"),
    }
    if file := fetch("vocab.txt"):
        return WordPiece.read(file, **options)
    if file := fetch("tokenizer.json"):  # All that transformers 5 saves.
        ids = files.read_json(file)["model"]["vocab"]
        return WordPiece(sorted(ids, key=ids.get), **options)
    return None


def _read_tensors(fetch: Fetch, name: str) -> dict[str, np.ndarray]:
    if file := fetch(tensors.FILENAME):
        return tensors.read(file)
    index = fetch(tensors.FILENAME + ".index.json")
    shards = sorted(set(files.read_json(index)["weight_map"].values())) if index else []
    found = [file for shard in shards if (file := fetch(shard))]
    if not found or len(found) < len(shards):
        raise UserError(
            f"{name} has no complete {tensors.FILENAME}. Pickled weights are not read: load them "
            "with transformers and call save_pretrained."
        )
    return {key: array for file in found for key, array in tensors.read(file).items()}


def _oriented(ours: str, array: np.ndarray) -> np.ndarray:
    """Our kernels are [in, out] and PyTorch's [out, in]."""
    return array.T if ours.endswith("/kernel") else array


def read(name: str, fetch: Fetch) -> Artifact:
    file = fetch("config.json")
    if file is None:
        raise UserError(f"{name} has no config.json, so it is no work directory, export or model.")
    theirs = files.read_json(file)
    # The first BERTs were published before configs named their type.
    kind = theirs.get("model_type", "bert" if "type_vocab_size" in theirs else None)
    if kind not in _FAMILIES:
        raise UserError(f"{name} is a model of type {kind!r}; only bert and t5 are supported.")
    family = _FAMILIES[kind]
    try:
        shape = family.read_shape(theirs)
    except KeyError as error:
        raise UserError(f"{file}: {error} is missing or not supported.") from None

    def read_weights() -> Weights:
        found = {family.usual_name(key): x for key, x in _read_tensors(fetch, name).items()}
        arrays = {
            ours: _oriented(ours, found.pop(key))
            for ours, key in family.weight_names(shape).items()
            if key in found
        }
        return Weights(arrays, tuple(found))

    config, labels = family.read_task(theirs, shape)
    return Artifact(name, config, shape, labels, lambda: _read_vocab(fetch, kind), read_weights)


def write(folder: files.Path, model: Artifact, weights: Weights) -> None:
    family = _FAMILIES.get(model.shape.architecture)
    if family is None:
        raise UserError(
            "transformers has no class for this Transformer: --format=hf is for BERT and T5."
        )
    config, tokenizer_config = family.write_configs(model, weights)
    names = family.weight_names(model.shape)
    if unknown := sorted(set(weights.arrays) - set(names)):
        raise UserError(f"transformers has no place for {', '.join(unknown[:5])}.")
    arrays = {names[ours]: _oriented(ours, array) for ours, array in weights.arrays.items()}
    tensors.write(folder / tensors.FILENAME, arrays, format="pt")
    if model.vocab:
        files.write(folder / model.vocab.filename, model.vocab.serialize())
        files.write_json(folder / _SETTINGS, tokenizer_config)
    files.write_json(folder / "config.json", config)
