"""Finding, opening and writing files as bytes: local, `gs://` or `https://`."""

import contextlib
import glob
import gzip
import hashlib
import io
import json
import logging
import os
import pathlib
import shutil
import string
import sys
import tempfile
import urllib.error
import urllib.parse
import urllib.request
import uuid
import zlib
from collections.abc import Iterator
from http.client import HTTPException
from typing import IO, Any, TypeAlias

from etils import epath

from t5x_lite.errors import UserError, import_extra

log = logging.getLogger(__name__)
# Otherwise epath imports TensorFlow whenever it is installed.
os.environ.setdefault("EPATH_USE_TF", "0")

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]
STDIN = "-"
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)


def is_url(name: PathLike) -> bool:
    return str(name).startswith(("https://", "http://"))


def is_bucket(name: PathLike) -> bool:
    return str(name).startswith("gs://")


def suffix(name: str) -> str:
    """`Train.TSV.gz` -> `tsv`"""
    name = name.partition("?")[0] if is_url(name) else name
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def path(name: PathLike) -> Path:
    if is_bucket(name):
        fsspec = import_extra("fsspec", "gcs", "A gs:// path")
        import_extra("gcsfs", "gcs", "A gs:// path")
        # Cached listings would hide what other hosts, and Orbax, have written since.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
        return Path(name)
    return Path(os.path.abspath(os.path.expanduser(name)))


def cache_home() -> Path:
    """This machine's cache of downloads, token stores and compiled programs."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return path(os.environ.get("T5X_LITE_CACHE") or f"{base}/t5x_lite")


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _downloaded(url: str) -> Path:
    return cache_home() / "downloads" / fingerprint(url) / "content"


def _download(url: str) -> Path | None:
    """The cached copy of a URL, or None if the server has no such file."""
    target = _downloaded(url)
    if not target.exists():
        address = urllib.parse.quote(url, safe=string.punctuation)
        try:
            with urllib.request.urlopen(address, timeout=60) as reply, replacing(target) as out:
                log.info("Downloading %s", url)
                shutil.copyfileobj(reply, out)
                if reply.length:
                    raise HTTPException(f"the last {reply.length} bytes never came")
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 404:
                return None
            raise UserError(
                f"Cannot download {url}: {error}.\nCheck the network, or give local files "
                "with --config.data.train, --config.data.eval and --config.data.test."
            ) from None
    return target


def _matches(pattern: str) -> list[str]:
    if path(pattern).exists():
        return [] if path(pattern).is_dir() else [pattern]
    if not is_bucket(pattern):
        return list(filter(os.path.isfile, glob.glob(os.path.expanduser(pattern))))
    bucket, _, rest = pattern.removeprefix("gs://").partition("/")
    return list(map(str, path(f"gs://{bucket}").glob(rest))) if glob.has_magic(rest) else []


def find(pattern: str) -> list[str]:
    """The files that a path, glob or URL stands for, sorted. `NAME` also finds `NAME.gz`."""
    names = [pattern, pattern + ".gz"]
    if is_url(pattern):  # The cache comes first, so that a second run needs no network.
        names.sort(key=lambda name: not _downloaded(name).exists())
        return next(([name] for name in names if _download(name)), [])
    found = {match.removesuffix(".gz"): match for match in _matches(names[1])}
    found |= {match.removesuffix(".gz"): match for match in sorted(_matches(pattern))[::-1]}
    return [found[name] for name in sorted(found)]


def _open_raw(name: PathLike) -> IO[bytes]:
    if name == STDIN:
        return io.BytesIO(sys.stdin.buffer.read())
    try:
        file = _download(str(name)) if is_url(name) else path(name)
        if file is None:
            raise FileNotFoundError
        stream = file.open("rb")
    except FileNotFoundError:
        raise UserError(f"No such file: {name}") from None
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}") from None
    if stream.seekable():
        return stream
    with stream:  # A pipe.
        return io.BytesIO(stream.read())


def peek(stream: IO[bytes], size: int) -> bytes:
    head = stream.read(size)
    stream.seek(0)
    return head


@contextlib.contextmanager
def unzipped(raw: IO[bytes], name: PathLike) -> Iterator[IO[bytes]]:
    try:
        yield gzip.GzipFile(fileobj=raw) if peek(raw, 3) == b"\x1f\x8b\x08" else raw  # type: ignore[misc]
    except GZIP_ERRORS as error:
        raise UserError(f"{name} is a damaged gzip file: {error}") from None


@contextlib.contextmanager
def open_bytes(name: PathLike) -> Iterator[IO[bytes]]:
    """A seekable stream of a file's bytes, unzipped if its content is gzip."""
    with _open_raw(name) as raw, unzipped(raw, name) as stream:
        yield stream


def read_bytes(name: PathLike) -> bytes:
    with open_bytes(name) as stream:
        return stream.read()


def digest(name: PathLike) -> str:
    """A hash of a file's content. A large file is hashed once while its size and time stand."""
    memo = None
    if not is_url(name) and path(name).exists() and (stat := path(name).stat()).length > 2**26:
        memo = cache_home() / "digests" / fingerprint(str(path(name)), stat.length, stat.mtime)
        if memo.exists():
            return memo.read_text()
    content = hashlib.sha256()
    with _open_raw(name) as stream:
        while chunk := stream.read(2**22):
            content.update(chunk)
    if memo:
        write(memo, content.hexdigest()[:16])
    return content.hexdigest()[:16]


@contextlib.contextmanager
def replacing(name: PathLike) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole or not at all."""
    if is_bucket(name):  # An object appears when its upload ends.
        with path(name).open("wb") as out:
            yield out
        return
    target = pathlib.Path(path(name))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        with partial.open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write(name: PathLike, content: str | bytes) -> None:
    with replacing(name) as out:
        out.write(content.encode() if isinstance(content, str) else content)


def write_json(name: PathLike, value: Any) -> None:
    write(name, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def copy(source: PathLike, target: PathLike) -> None:
    with _open_raw(source) as stream, replacing(target) as out:
        shutil.copyfileobj(stream, out, 2**22)


@contextlib.contextmanager
def local_copy(name: PathLike) -> Iterator[str]:
    """A path on this machine, for libraries that cannot read a bucket."""
    if not is_bucket(name):
        yield str(path(name))
        return
    with tempfile.TemporaryDirectory() as folder:
        copy(name, local := os.path.join(folder, path(name).name))
        yield local
