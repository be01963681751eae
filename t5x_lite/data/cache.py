"""Folders that are built once, named by a fingerprint and committed by a manifest."""

import json
import pathlib
import shutil
import tempfile
from collections.abc import Callable

from t5x_lite import files

_MANIFEST = "manifest.json"


def _sizes(folder: files.Path) -> dict[str, int] | None:
    """The manifest's files, if the folder is committed and they are all still whole."""
    try:
        sizes = json.loads((folder / _MANIFEST).read_text())
        whole = all((folder / name).stat().length == size for name, size in sizes.items())
    except (OSError, ValueError):
        return None
    return sizes if whole else None


def _copy(source: files.Path, target: files.Path) -> None:
    for name in [*(_sizes(source) or ()), _MANIFEST]:
        files.copy(source / name, target / name)


def cached(cache_dir: str, key: str, build: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """A local folder with the files that `build` writes. A bucket's copy is fetched to disk."""
    shared = (files.path(cache_dir) if cache_dir else files.cache_home()) / key
    local = files.cache_home() / key if files.is_bucket(shared) else shared
    if _sizes(local) is None and _sizes(shared) is not None:
        _copy(shared, local)
    if _sizes(local) is None:
        local.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=local.parent, prefix=".building-") as scratch:
            folder = pathlib.Path(scratch, key)
            folder.mkdir()
            build(folder)
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            files.write_json(folder / _MANIFEST, sizes)
            if _sizes(local) is None:  # Another run may have finished the same work meanwhile.
                shutil.rmtree(local, ignore_errors=True)
                folder.rename(local)
    if _sizes(shared) is None:
        _copy(local, shared)
    return pathlib.Path(local)
