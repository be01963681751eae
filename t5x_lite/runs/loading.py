"""Reads any MODEL as an `Artifact`: its shape, vocabulary, labels and weights."""

from t5x_lite.artifact import Artifact, Weights
from t5x_lite.errors import UserError
from t5x_lite.interop import ctranslate2, huggingface, onnx, t5x, tensorflow
from t5x_lite.interop.tensorflow import saved_model
from t5x_lite.io import files
from t5x_lite.runs.storage import checksums, native


def read(
    model: files.PathLike, checkpoint: str | None = None, cache_dir: str = "", task: str = ""
) -> Artifact:
    """Opens a work directory, an export, a Hugging Face model, or a TensorFlow or t5x checkpoint.

    A model of the hub is kept in `cache_dir`, if given, and from then on read from there.
    `task` is that of a run which starts from the model, and may need only part of it.
    """
    with files.bucket_faults(model):
        found = _find(model, checkpoint, cache_dir, task)
    read_weights = found.read_weights

    def finite_weights() -> Weights:
        assert read_weights
        with files.bucket_faults(model):
            weights = read_weights()
        if names := checksums.not_finite(weights.arrays):
            raise UserError(
                f"{model}: the weight {names[0]} is not finite. The file is damaged, or its "
                "training diverged. Use another copy or an earlier checkpoint."
            )
        return weights

    found.read_weights = read_weights and finite_weights
    return found


def _find(model: files.PathLike, checkpoint: str | None, cache_dir: str, task: str) -> Artifact:
    name, folder = str(model), files.path(model)
    if record := native.read_record(folder):
        engines = {ctranslate2.FOLDER: ctranslate2.read, onnx.ENTRY: onnx.read}
        reader = next((engines[entry] for entry in engines if entry in record), native.read)
        found = reader(folder, record, checkpoint)
        if found.engine and task:
            raise found.refusal("be a run's init_from")
        return found
    if (folder / ctranslate2.WEIGHTS).exists() and any(folder.glob("*_vocabulary.*")):
        raise UserError(
            f"{name} holds only CTranslate2's own files, without our vocabulary and settings. Name "
            "the whole folder that `t5x-lite export --format=ctranslate2` wrote."
        )
    described = (folder / huggingface.CONFIG).exists()
    if not described and (file := t5x.find(folder, checkpoint)):
        return t5x.read(name, file)
    if checkpoint not in (None, "latest"):
        raise UserError(f"{name} is no work directory: it has no checkpoint {checkpoint!r}.")
    if not described and (prefix := tensorflow.find(name)):
        return tensorflow.read(name, prefix)
    if (folder / saved_model.GRAPH).exists():
        raise UserError(
            f"{name} is a SavedModel, which only TensorFlow runs. Name the job directory or the "
            "checkpoint that it was exported from."
        )
    if fetch := huggingface.locate(name, cache_dir, task):
        return huggingface.read(name, fetch, task, cache_dir)
    raise UserError(f"No such work directory, export, model or checkpoint: {name}")
