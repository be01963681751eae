"""The task and the runner of an export that CTranslate2 or ONNX Runtime runs in place of JAX."""

from t5x_lite import config as configs
from t5x_lite import tasks
from t5x_lite.artifact import Artifact
from t5x_lite.inference.decode_options import DecodeOptions
from t5x_lite.inference.export_runner import ExportRunner
from t5x_lite.interop import onnx
from t5x_lite.interop.ctranslate2.generator import CTranslate2Generator
from t5x_lite.interop.onnx.runner import OnnxEncoder, OnnxRunner
from t5x_lite.tasks.encoder_task import EncoderTask
from t5x_lite.tasks.task import Task
from t5x_lite.tasks.translation import Translation


def open_export(model: Artifact) -> tuple[Task, ExportRunner]:
    """Opens the export's files, and refuses any setting that its engine cannot follow."""
    assert model.engine
    model.config = config = configs.load(model.config)
    if config.model.dtype not in ("auto", "float32"):
        raise model.refusal(f"run in model.dtype={config.model.dtype}")
    if model.engine.name == onnx.NAME:
        encoder = OnnxEncoder(model)
        task = tasks.find(config.task)(config, model, "cpu")
        assert isinstance(task, EncoderTask)
        task.engine, task.pack = encoder, False
        return task, OnnxRunner(config.eval.batch_size)
    task = tasks.find(config.task)(config, model, "cpu")
    if not isinstance(task, Translation):
        raise model.refusal(f"run the task {config.task}")
    task.generator = CTranslate2Generator(model)
    task.generator.fit(DecodeOptions.from_config(config))
    return task, ExportRunner(config.eval.batch_size)
