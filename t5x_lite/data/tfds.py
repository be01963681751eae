"""TensorFlow Datasets, downloaded, prepared and read without TensorFlow."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from t5x_lite import files
from t5x_lite.data import tfrecord
from t5x_lite.errors import UserError

# All that TFDS's archive extractor wants of TensorFlow.
_TENSORFLOW_STAND_IN = types.SimpleNamespace(
    compat=types.SimpleNamespace(as_text=os.fsdecode),
    io=types.SimpleNamespace(
        gfile=types.SimpleNamespace(GFile=lambda name, mode: files.path(name).open(mode))
    ),
)


@functools.cache
def _builder(name: str, data_dir: str) -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import extractor
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Or it asks a bucket for metadata that it does not need.
    dataset = name.partition("/")[0].partition(":")[0]
    # Without TensorFlow these builders register only when their modules are imported.
    for module in (f"translate.{dataset.removesuffix('_translate')}", f"text.{dataset}"):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"tensorflow_datasets.{module}")
    builder = tfds.builder(name, data_dir=data_dir or None)
    if not builder.is_prepared():
        with (
            mock.patch.object(extractor, "tf", _TENSORFLOW_STAND_IN),
            contextlib.redirect_stdout(sys.stderr),
        ):
            builder.download_and_prepare(file_format="array_record")
    return builder


def _open(spec: str, data_dir: str) -> tuple[Any, Any]:
    name, _, split = spec.removeprefix("tfds:").partition(":")
    if not name or not split:
        raise UserError(f"{spec}: a TFDS source is written tfds:NAME/CONFIG:SPLIT.")
    try:
        builder = _builder(name, data_dir)
        return builder, builder.info.splits[split]
    except Exception as error:  # TFDS passes on whatever its downloads and builders raise.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        raise UserError(
            f"Cannot get {spec}: {reason}\n"
            "TFDS downloads a dataset once, which needs the network. Or point "
            "--config.data.tfds_dir at a prepared copy,\nor give files: "
            "--config.data.train=FILES --config.data.eval=FILES --config.data.test=FILES"
        ) from None


def identity(spec: str, data_dir: str) -> list[Any]:
    builder, split = _open(spec, data_dir)
    return [spec, str(builder.version), split.num_examples]


def _examples(shard: Any) -> Iterator[tuple[str, tfrecord.Features]]:
    file, stop = shard.filename, shard.skip + shard.num_examples
    if ".array_record" not in file:
        yield from tfrecord.read_examples(file, shard.skip, stop)
        return
    from array_record.python.array_record_module import ArrayRecordReader

    with files.local_copy(file) as local, contextlib.closing(ArrayRecordReader(local)) as reader:
        for start in range(shard.skip, stop, 4096):
            for index, record in enumerate(reader.read(start, min(start + 4096, stop)), start):
                where = f"{file}, record {index}"
                yield where, tfrecord.parse_example(where, record)


def read(spec: str, data_dir: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Records with text decoded and class labels by name; None where a label is withheld."""
    builder, split = _open(spec, data_dir)
    classes = {name: getattr(kind, "names", None) for name, kind in builder.info.features.items()}
    for shard in split.file_instructions:
        for where, features in _examples(shard):
            record = {name: values[0] for name, values in features.items() if len(values) == 1}
            for name, value in record.items():
                if isinstance(value, bytes):
                    record[name] = value.decode(errors="surrogateescape")
                elif value == -1 and (name == "label" or classes.get(name)):
                    record[name] = None
                elif names := classes.get(name):
                    record[name] = names[value]
            yield where, record
