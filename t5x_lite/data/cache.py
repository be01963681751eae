"""Folders that are built once, named by a fingerprint and committed by a manifest."""

import json
import pathlib
import shutil
import tempfile
from collections.abc import Callable

from t5x_lite import files
from t5x_lite.errors import UserError

_MANIFEST = "manifest.json"


def _sizes(folder: files.Path) -> dict[str, int] | None:
    """The manifest's files, if the folder is committed and they are all still whole."""
    try:
        sizes = json.loads((folder / _MANIFEST).read_text())
        whole = all((folder / name).stat().length == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return None
    return sizes if whole else None


def _copy(source: files.Path, target: files.Path) -> None:
    for name in [*(_sizes(source) or ()), _MANIFEST]:
        files.copy(source / name, target / name)


def _build(target: files.Path, build: Callable[[pathlib.Path], None]) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        building = tempfile.TemporaryDirectory(dir=target.parent, prefix=".building-")
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {target.parent}: {error.strerror}. Choose another folder "
            "with data.cache_dir or $T5X_LITE_CACHE."
        ) from None
    with building as scratch:
        folder = pathlib.Path(scratch, target.name)
        folder.mkdir()
        build(folder)
        sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        files.write_json(folder / _MANIFEST, sizes)
        try:
            folder.rename(target)
        except OSError:  # Another run has finished the same work, or a damaged copy lies there.
            if _sizes(target) is None:
                shutil.rmtree(target, ignore_errors=True)
                folder.rename(target)


def cached(cache_dir: str, key: str, build: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """A local folder with the files that `build` writes. A bucket's copy is fetched to disk."""
    shared = (files.path(cache_dir) if cache_dir else files.cache_home()) / key
    local = files.cache_home() / key if files.is_bucket(shared) else shared
    if _sizes(local) is None and _sizes(shared) is not None:
        _copy(shared, local)
    if _sizes(local) is None:
        _build(local, build)
    if _sizes(shared) is None:
        _copy(local, shared)
    return pathlib.Path(local)
