"""From a config to the model that it describes: shape, vocabulary, labels, first weights."""

import dataclasses
import logging
import pathlib
import random
from collections.abc import Iterable

from t5x_lite import artifacts, files, tasks
from t5x_lite import vocab as vocabs
from t5x_lite.artifacts import Artifact, Weights
from t5x_lite.artifacts.artifact import numbered_labels
from t5x_lite.config import Config
from t5x_lite.data.cache import cached
from t5x_lite.errors import UserError
from t5x_lite.models.shape import STYLES, Shape
from t5x_lite.tasks import datasets
from t5x_lite.vocab.wordpiece import SPECIALS

log = logging.getLogger(__name__)


def _sample(texts: Iterable[str], count: int) -> list[str]:
    """Reservoir sampling. Its seed is fixed, so that runs of any seed share a vocabulary."""
    rng, kept = random.Random(0), []
    for seen, text in enumerate(filter(None, texts)):
        if seen < count:
            kept.append(text)
        elif (at := rng.randrange(seen + 1)) < count:
            kept[at] = text
    return kept


def _trained_vocab(config: Config) -> vocabs.Vocab:
    task = tasks.find(config.task)
    sources = datasets.training_sources(task, config)
    if any(source.is_tfrecord for source in sources):
        raise UserError("TFRecords hold token ids. Give their vocabulary with vocab.path.")

    def build(folder: pathlib.Path) -> None:
        texts = (text for source in sources for text in task.texts(config, source))
        if not (sample := _sample(texts, config.vocab.sample)):
            raise UserError(f"There is no text in {config.data.train}.")
        log.info("Training a vocabulary of up to %d pieces", config.vocab.size)
        vocab = task.train_vocab(config, sample)
        (folder / "vocab").write_bytes(vocab.serialize())
        files.write_json(folder / "options.json", [vocab.kind, vocab.options])

    settings = datasets.reading_settings(config) | {"max_length": None}
    contents = [source.fingerprint() for source in sources]
    key = files.fingerprint(config.task, settings, contents, config.vocab.to_dict())
    folder = cached(config.data.cache_dir, f"vocab-{key}", build)
    kind, options = files.read_json(folder / "options.json")
    return vocabs.KINDS[kind].read(folder / "vocab", **options)


def _vocab(config: Config, start: Artifact | None) -> vocabs.Vocab | None:
    lowercase = config.vocab.lowercase
    if config.vocab.path:
        return vocabs.read(config.vocab.path, lowercase)
    if start is None:
        return _trained_vocab(config)
    if isinstance(start.vocab, vocabs.WordPiece) and lowercase is not None:
        return vocabs.WordPiece(start.vocab.pieces, lowercase, start.vocab.strip_accents)
    return start.vocab


def _shape(config: Config, vocab_size: int) -> Shape:
    model, style = config.model, STYLES[config.model.architecture]
    if model.head_size is None and model.hidden_size % model.heads:
        raise UserError(
            f"model.heads={model.heads} does not divide model.hidden_size={model.hidden_size}."
        )
    return Shape(
        architecture=model.architecture,
        vocab_size=vocab_size,
        hidden_size=model.hidden_size,
        mlp_size=model.mlp_size,
        heads=model.heads,
        head_size=model.head_size or model.hidden_size // model.heads,
        layers=model.layers,
        activation=style.activation,
        norm_epsilon=style.norm_epsilon,
        decoder_layers=0 if model.architecture == "bert" else model.layers,
        max_positions=max(config.data.max_length, 512),
    )


def _without_classifier(start: Artifact) -> Weights:
    arrays, ignored = start.read_weights()  # type: ignore[misc]
    head = tuple(name for name in arrays if name.startswith("classifier/"))
    return Weights({k: x for k, x in arrays.items() if k not in head}, ignored + head)


def describe(config: Config, read_data: bool = True) -> Artifact:
    """Without `read_data` no data or vocabulary is touched, and only the shapes are right."""
    task = tasks.find(config.task)
    start = artifacts.read(config.init_from) if config.init_from else None
    architecture = start.shape.architecture if start else config.model.architecture
    if architecture not in task.architectures:
        raise UserError(
            f"The task {config.task} needs a {' or '.join(task.architectures)} model, but "
            f"{config.init_from or 'model.architecture'} is {architecture}."
        )
    vocab = _vocab(config, start) if read_data else vocabs.WordPiece(SPECIALS)
    labels = task.find_labels(config, start.labels if start else (), read_data)
    if start is None:
        size = vocab.size if vocab and read_data else config.vocab.size
        return Artifact(config.name, config, _shape(config, size), labels, lambda: vocab)
    if vocab and vocab.size > start.shape.vocab_size:
        raise UserError(
            f"The vocabulary has {vocab.size} entries, so it gives token ids outside the "
            f"{start.shape.vocab_size} of {config.init_from}."
        )
    model = dataclasses.replace(
        start, config=config, labels=labels, read_vocab=lambda: vocab, version="initial"
    )
    if start.labels not in (labels, numbered_labels(len(labels))):
        model.read_weights = lambda: _without_classifier(start)
    return model
