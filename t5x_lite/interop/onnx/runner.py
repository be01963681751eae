"""Runs an ONNX export in ONNX Runtime, where a task would run its module through a `Runner`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from t5x_lite.artifact import Artifact
from t5x_lite.data.store import chunks
from t5x_lite.inference.export_runner import ExportRunner, cores
from t5x_lite.inference.runner import Batch, Params
from t5x_lite.interop import onnx

_STREAMS = 2  # Batches that run at once. Small operations are shared badly among cores.


def open_session(graph: bytes) -> Any:
    runtime = onnx.library("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = max(cores() // _STREAMS, 1)
    options.log_severity_level = 3  # Errors alone.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without this, sums of int8 products overflow on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class OnnxEncoder:
    """Gives what the task's module would, for rows that each hold at most one example."""

    def __init__(self, model: Artifact) -> None:
        assert model.engine
        onnx.check_config(model)
        self._head = onnx.HEADS[model.config.task]
        self._session = open_session(model.engine.read_files()[onnx.GRAPH])

    def __call__(self, inputs: Batch) -> np.ndarray:
        """Padding at the end of the rows is not computed, and nor are empty rows."""
        real = np.asarray(inputs["segments"]) > 0
        rows, length = real.any(axis=1), np.flatnonzero(real.any(axis=0))[-1] + 1
        feeds = {
            name: np.asarray(inputs[ours], np.int32)[rows, :length]
            for name, ours in onnx.INPUTS.items()
        }
        (outputs,) = self._session.run(None, feeds)
        per_token = self._head.per_token
        whole = np.zeros((len(real), real.shape[1] if per_token else 1, outputs.shape[-1]), "f4")
        whole[rows, :length] = outputs if per_token else outputs[:, None]
        return whole


class OnnxRunner(ExportRunner):
    """Calls a task's functions as they are. A batch may have any shape."""

    def buckets(
        self, lengths: Sequence[int], max_length: int
    ) -> Iterator[tuple[list[int], tuple[int, int]]]:
        for group in chunks(sorted(range(len(lengths)), key=lambda at: -lengths[at]), self.rows):
            yield group, (len(group), lengths[group[0]])

    def __call__(self, function: Callable[..., Any], params: Params, batch: Batch) -> Any:
        self.poll()
        return function(params, batch)

    def map(
        self, function: Callable[..., Any], params: Params, batches: Iterable[Batch]
    ) -> Iterator[Any]:
        pool = ThreadPoolExecutor(_STREAMS)
        try:
            for some in chunks(batches, 64):
                yield from pool.map(lambda batch: self(function, params, batch), some)
        finally:
            pool.shutdown(cancel_futures=True)
