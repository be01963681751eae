"""Writing a MODEL as a folder that stands on its own."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import jax

from t5x_lite import config as configs
from t5x_lite import progress, sharding, tasks
from t5x_lite.api.opening import Overrides, open_model
from t5x_lite.artifact import Artifact, Weights
from t5x_lite.errors import UserError
from t5x_lite.interop import ctranslate2, huggingface, onnx
from t5x_lite.interop.ctranslate2 import generator
from t5x_lite.interop.ctranslate2 import shortlist as shortlists
from t5x_lite.interop.huggingface import peft_writer
from t5x_lite.interop.onnx import graph
from t5x_lite.interop.tensorflow import saved_model
from t5x_lite.io import files
from t5x_lite.runs.data import datasets
from t5x_lite.runs.storage import native
from t5x_lite.runtime import devices
from t5x_lite.tasks.question_answering import is_named_for_squad2
from t5x_lite.tasks.translation import Translation
from t5x_lite.training import parameters


def _shortlist(model: Artifact, data: bool | str) -> shortlists.Shortlist:
    """Builds a shortlist from the pairs of a SOURCE, or else from those that the run learnt."""
    assert model.vocab
    shortlists.check_size(model.vocab)
    config = configs.load(model.config)
    if not (specs := config.data.train if data is True else str(data)):
        raise UserError(f"{model.name} names no training data, so give some: --shortlist=SOURCE")
    task = tasks.find(config.task)(config, model, "cpu")
    assert isinstance(task, Translation)
    corpora = []
    for source in datasets.sources_of(type(task), config, specs)[0]:
        if source.task != "translation":
            continue
        pairs = task.pairs(source, Counter(), training=True)
        directed = task.for_data(*source.languages)
        form, options = directed.pair_format, directed.text_translator().options
        ids = (
            (form.source.tokens(pair.source), pair.target)
            for pair in progress.track(pairs, f"Reading {source.name}", unit="pairs")
            if pair.source and pair.target
        )
        corpora.append(
            shortlists.sample(ids, form.source.after, generator.output_start(options, model))
        )
    if not any(corpora):
        raise UserError(f"{specs} has no pairs to build a shortlist from.")
    return shortlists.build([corpus for corpus in corpora if corpus], model.vocab)


def _write_ctranslate2(
    folder: files.Path,
    model: Artifact,
    weights: Weights,
    quantize: str | None = None,
    shortlist: bool | str = False,
) -> None:
    ctranslate2.check(model)
    positions = generator.positions_needed(generator.adapt(model))
    built = _shortlist(model, shortlist) if shortlist else None
    ctranslate2.write(folder, model, weights, quantize, positions, built)


def _write_onnx(
    folder: files.Path, model: Artifact, weights: Weights, quantize: str | None = None
) -> None:
    onnx.check(model)
    model.config = configs.override(configs.load(model.config), {"model.dtype": "auto"})
    plain = {"model.remat": False, "model.scan": "false", "model.attention": "plain"}
    config = configs.override(model.config, plain)
    task = tasks.find(config.task)(config, replace(model, read_weights=lambda: weights), "cpu")
    mesh = sharding.make_mesh(configs.defaults().mesh, jax.devices("cpu")[:1])
    params = jax.device_get(parameters.create(task, mesh, complete=True))
    onnx.write(folder, model, graph.build(task, params, quantize), quantize)


WRITERS: dict[str, Callable[..., None]] = {
    "native": native.write,
    "hf": huggingface.write,
    "peft": peft_writer.write,
    "saved_model": saved_model.write,
    "ctranslate2": _write_ctranslate2,
    "onnx": _write_onnx,
}


def check_empty(out: files.PathLike) -> None:
    folder = files.path(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} exists and is not empty. Export to a new folder.")


@devices.cpu_only()
def export(
    model: files.PathLike,
    out: files.PathLike,
    format: str = "native",
    checkpoint: str | None = None,
    overrides: Overrides = (),
    quantize: str | None = None,
    shortlist: bool | str = False,
) -> None:
    """`out` must be new or empty, so that nothing is overwritten.

    A CTranslate2 export gets a `shortlist` from that SOURCE, or if it is true from `data.train`.
    """
    if format not in WRITERS:
        raise UserError(f"No export format {format!r}. Choose from {', '.join(WRITERS)}.")
    if quantize and format not in ("ctranslate2", "onnx"):
        raise UserError(f"The format {format} is not quantised. Add --format=ctranslate2 or onnx.")
    if quantize not in (None, "int8"):
        raise UserError(f"No quantisation {quantize!r}. Choose from int8.")
    if shortlist and format != "ctranslate2":
        raise UserError(f"The format {format} has no shortlist. Add --format=ctranslate2.")
    check_empty(out)
    found = open_model(model, checkpoint, overrides, trust_task=True)  # Nothing is imported.
    assert found.read_weights
    qa = found.config.get("qa")
    if qa and qa.no_answer_threshold is None and is_named_for_squad2(found):
        qa.no_answer_threshold = 0.0  # The export has another name, and must still abstain.
    options = {key: x for key, x in {"quantize": quantize, "shortlist": shortlist}.items() if x}
    WRITERS[format](files.path(out), found, found.read_weights(), **options)
