"""What the exports for other libraries share: an entry in our config.json, and checked files."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from t5x_lite.artifact import Artifact, Engine, Weights
from t5x_lite.errors import UserError
from t5x_lite.io import files
from t5x_lite.runs.storage import native

_RESTORE = "Put back the file as it was written, or export the model again."


@contextlib.contextmanager
def entry_of(folder: files.Path, record: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """Gives the record's entry, and reports a field that the block does not find in it."""
    try:
        yield record[name]
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{folder / native.RECORD} is damaged: its {name!r} lacks {error}. {_RESTORE}"
        ) from None


def _read_checked(file: files.Path, digest: str) -> bytes:
    """An engine trusts its files: damage would crash the process, or change the outputs."""
    if not file.exists():
        raise UserError(f"{file} is missing. Copy the whole export, or export the model again.")
    if hashlib.sha256(content := files.read_bytes(file)).hexdigest() != digest:
        raise UserError(
            f"{file} is damaged or was edited: it does not match its checksum in the export's "
            f"{native.RECORD}. {_RESTORE}"
        )
    return content


def file_reader(folder: files.Path, digests: Mapping[str, str]) -> Callable[[], dict[str, bytes]]:
    def read_files() -> dict[str, bytes]:
        with files.bucket_faults(folder):
            return {name: _read_checked(folder / name, x) for name, x in digests.items()}

    return read_files


def with_engine(model: Artifact, engine: Engine, checkpoint: str | None) -> Artifact:
    native.refuse_other_checkpoints(model, checkpoint)

    def read_weights() -> Weights:
        raise model.refusal("give its weights back, to export or train them")

    model.engine, model.read_weights, model.version = engine, read_weights, "export"
    return model
