"""Converts an encoder with its head to an ONNX graph, by jax2onnx, and checks the result."""

import contextlib
import logging
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from t5x_lite.errors import UserError
from t5x_lite.inference.runner import Params
from t5x_lite.interop import onnx
from t5x_lite.interop.onnx.runner import open_session
from t5x_lite.tasks.task import Task

_OPSET = 21
_LARGEST = 2**31 - 2**24  # The bytes of weights that fit in one protobuf, beside the operations.
_TOLERANCE = 1e-3  # Of the largest output. Rounding is far below it, and a wrong graph far above.


def _forward(task: Task, params: Params) -> Callable[..., jax.Array]:
    """Returns the function of `onnx.INPUTS`, for a batch with one example in each row."""
    head = onnx.HEADS[task.config.task]

    def forward(*ids: jax.Array) -> jax.Array:
        inputs = dict(zip(onnx.INPUTS.values(), ids, strict=True))
        inputs["positions"] = jnp.broadcast_to(jnp.arange(ids[0].shape[1]), ids[0].shape)
        one_slot: dict[str, Any] = {"classify": [jnp.zeros_like(ids[0][:, :1])], "vectors": [1]}
        arguments = inputs, *one_slot.get(head.method, [])
        outputs = task.module.apply({"params": params}, *arguments, method=head.method)
        return outputs if head.per_token else outputs[:, 0]

    return forward


def _convert(forward: Callable[..., jax.Array], output: str) -> Any:
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), jnp.int32)
    specs = [ids] * len(onnx.INPUTS)
    # While it traces, jax2onnx replaces functions of jax.numpy with versions that fail on a free
    # length. So the model is traced first, and the converter sees only JAX's primitives.
    with jax.disable_jit():
        traced = jaxpr_as_fun(jax.make_jaxpr(forward)(*specs))
    names = {"input_names": list(onnx.INPUTS), "output_names": [output]}
    model = onnx.library("jax2onnx").to_onnx(traced, specs, opset=_OPSET, **names)
    for node in model.graph.node:  # ONNX Runtime packs and quantises only the weights of a MatMul.
        if node.op_type == "Einsum" and node.attribute[0].s == b"abc,cd->abd":
            node.op_type = "MatMul"
            del node.attribute[:]
    return model


def _compare(task: Task, forward: Callable[..., jax.Array], graph: bytes) -> None:
    """Runs both on random rows, one of which is padded."""
    shape, random = task.shape, np.random.default_rng(0)
    size = 2, min(task.length, 80)  # Longer than the reach of ModernBERT's local attention.
    mask = np.arange(size[1]) < np.array([[size[1]], [size[1] // 2 + 1]])
    tokens = random.integers(shape.vocab_size, size=size)
    types = random.integers(max(shape.token_types, 1), size=size)
    ids = [x.astype(np.int32) for x in (tokens, mask, types)]
    (found,) = open_session(graph).run(None, dict(zip(onnx.INPUTS, ids, strict=True)))
    wanted = np.asarray(jax.jit(forward)(*ids))
    if not (error := abs(found - wanted).max()) <= _TOLERANCE * max(abs(wanted).max(), 1):
        raise UserError(
            f"The ONNX graph of {task.model.name} differs from the model by {error:.3g}, so it was "
            "not written. jax2onnx may convert one of its operations wrongly."
        )


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Both libraries give advice that is meant for their callers, through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _scale_rows(model: Any, width: int) -> None:
    """Divides each token by its largest entry before a product that reads `width` entries.

    ONNX Runtime rounds a whole batch with one scale. Inside the feed-forward network a few tokens
    are far larger than the rest, which would then be rounded to almost nothing.
    """
    library, graph = onnx.library("onnx"), model.graph
    make = library.helper.make_node
    wide = {x.name for x in graph.initializer if len(x.dims) == 2 and x.dims[0] == width}
    for name, value in {"last_axis": np.array([-1]), "least_scale": np.float32(1e-6)}.items():
        graph.initializer.append(library.numpy_helper.from_array(np.asarray(value), name))
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "MatMul" and node.input[1] in wide:
            x, y = node.input[0], node.output[0]
            node.input[0], node.output[0] = f"{y}_input", f"{y}_scaled"
            graph.node.insert(at + 1, make("Mul", [f"{y}_scaled", f"{y}_scale"], [y]))
            before = [
                make("ReduceMax", [x, "last_axis"], [f"{y}_max"]),
                make("ReduceMin", [x, "last_axis"], [f"{y}_min"]),
                make("Neg", [f"{y}_min"], [f"{y}_depth"]),
                make("Max", [f"{y}_max", f"{y}_depth", "least_scale"], [f"{y}_scale"]),
                make("Div", [x, f"{y}_scale"], [f"{y}_input"]),
            ]
            for each in reversed(before):
                graph.node.insert(at, each)


def _quantized(model: Any) -> bytes:
    """Rounds the layers' matrices to int8. Their inputs are rounded as the graph runs."""
    quantization = onnx.library("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, onnx.GRAPH)
        quantization.quantize_dynamic(model, file, ["MatMul"], per_channel=True)
        return file.read_bytes()


def build(task: Task, params: Params, quantize: str | None) -> bytes:
    """Returns the serialised graph. The task must compute in float32, with plain attention."""
    if (size := sum(x.nbytes for x in jax.tree.leaves(params))) > _LARGEST:
        raise UserError(
            f"{task.model.name} has {size / 2**30:.1f} GiB of weights, and an ONNX file holds 2. "
            "Export it as native."
        )
    forward = _forward(task, params)
    with _without_logs():
        try:
            model = _convert(forward, onnx.HEADS[task.config.task].output)
        except NotImplementedError as error:
            raise UserError(f"jax2onnx cannot convert {task.model.name}: {error}") from error
        if quantize:
            _scale_rows(model, task.shape.mlp_size)
        _compare(task, forward, graph := model.SerializeToString())
        return _quantized(model) if quantize else graph
