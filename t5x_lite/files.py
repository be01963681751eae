"""The one way to find, open and decode a user's file: local, `gs://` or `https://`."""

import codecs
import contextlib
import glob
import gzip
import hashlib
import io
import json
import logging
import os
import pathlib
import re
import shutil
import sys
import tempfile
import unicodedata
import urllib.error
import urllib.request
import uuid
import zlib
from collections.abc import Iterator
from http.client import HTTPException
from typing import IO, Any, TextIO

from etils import epath

from t5x_lite.errors import UserError, import_extra

log = logging.getLogger(__name__)
# Otherwise epath imports TensorFlow whenever it is installed.
os.environ.setdefault("EPATH_USE_TF", "0")

Path = epath.Path
PathLike = str | os.PathLike[str]
MAX_LINE = 1_000_000  # characters
STDIN = "-"
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_UNDECODED = re.compile("[\0\udc80-\udcff]")
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)


def is_url(name: PathLike) -> bool:
    return str(name).startswith(("https://", "http://"))


def is_bucket(name: PathLike) -> bool:
    return str(name).startswith("gs://")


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


def _download(url: str) -> Path | None:
    """The cached copy of a URL, or None if the server has no such file."""
    target = cache_home() / "downloads" / fingerprint(url) / "content"
    if not target.exists():
        try:
            with urllib.request.urlopen(url, timeout=60) as reply, replacing(target) as out:
                log.info("Downloading %s", url)
                shutil.copyfileobj(reply, out)
                if reply.length:
                    raise HTTPException(f"the last {reply.length} bytes never came")
        except (OSError, HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 404:
                return None
            raise UserError(
                f"Cannot download {url}: {error}.\nCheck the network, or give local files "
                "with --config.data.train, --config.data.eval and --config.data.test."
            ) from None
    return target


def find(pattern: str) -> list[str]:
    """The files that a path, glob or URL stands for, sorted. `NAME` also finds `NAME.gz`."""
    for name in (pattern, pattern + ".gz"):
        if is_url(name):
            found = [name] if _download(name) else []
        elif path(name).exists():
            found = [] if path(name).is_dir() else [name]
        elif is_bucket(name) and glob.has_magic(name):
            bucket, _, rest = name.removeprefix("gs://").partition("/")
            found = [str(match) for match in path(f"gs://{bucket}").glob(rest)]
        else:
            found = [
                match for match in glob.glob(os.path.expanduser(name)) if os.path.isfile(match)
            ]
        if found:
            return sorted(found)
    return []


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


def _peek(stream: IO[bytes], size: int) -> bytes:
    head = stream.read(size)
    stream.seek(0)
    return head


@contextlib.contextmanager
def _unzipped(raw: IO[bytes], name: PathLike) -> Iterator[IO[bytes]]:
    try:
        yield gzip.GzipFile(fileobj=raw) if _peek(raw, 3) == b"\x1f\x8b\x08" else raw  # type: ignore[misc]
    except GZIP_ERRORS as error:
        raise UserError(f"{name} is a damaged gzip file: {error}") from None


@contextlib.contextmanager
def open_bytes(name: PathLike) -> Iterator[IO[bytes]]:
    """A seekable stream of a file's bytes, unzipped if its content is gzip."""
    with _open_raw(name) as raw, _unzipped(raw, name) as stream:
        yield stream


def read_bytes(name: PathLike) -> bytes:
    with open_bytes(name) as stream:
        return stream.read()


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS if head.startswith(mark)), None)


def _decoder(stream: IO[bytes], encoding: str) -> TextIO:
    encoding = _marked_encoding(_peek(stream, 4)) or encoding
    try:
        # Bad bytes become lone surrogates, so that the error can name their line.
        text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n")
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    # A carriage return ends lines only in a file that has no line feed at all.
    has_line_feed = any("\n" in chunk for chunk in iter(lambda: text.read(MAX_LINE), ""))
    text.seek(0)
    text.reconfigure(newline="\n" if has_line_feed else "\r")
    return text


def read_raw_lines(name: PathLike, encoding: str = "utf-8", limit: int = MAX_LINE) -> Iterator[str]:
    """A text file's lines as they are written, without their ends."""
    number = 0
    with open_bytes(name) as stream:
        try:
            text = _decoder(stream, encoding)
            while line := text.readline(limit + 2):
                line = line.removesuffix("\n").removesuffix("\r")
                if _UNDECODED.search(line):
                    raise UnicodeError
                number += 1
                if len(line) > limit:
                    raise UserError(f"{name}, line {number}: longer than {limit:,} characters.")
                yield line
        except UnicodeError:
            raise UserError(
                f"{name}, line {number + 1}: not {encoding} text. Save it as UTF-8, or name its "
                "encoding, such as cp1252, with data.encoding (--encoding in commands without "
                "a config)."
            ) from None


def clean(text: str) -> str:
    """Text as every reader hands it on: accents composed, no space around it."""
    return unicodedata.normalize("NFC", text.strip())


def read_lines(name: PathLike, encoding: str = "utf-8") -> Iterator[str]:
    return map(clean, read_raw_lines(name, encoding))


def parse_json(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid JSON: {error}") from None


def read_json(name: PathLike, encoding: str = "utf-8") -> Any:
    return parse_json("\n".join(read_raw_lines(name, encoding, limit=2**28)), str(name))


def decode_json(data: bytes, where: str, limit: int) -> Any:
    """Parses a request's body as a file is parsed. `limit` bounds its bytes once unzipped."""
    with _unzipped(io.BytesIO(data), where) as stream:
        content = stream.read(limit + 1)
    if len(content) > limit:
        raise UserError(f"{where}: larger than {limit:,} bytes.")
    try:
        text = content.decode(_marked_encoding(content) or "utf-8")
    except UnicodeError as error:
        raise UserError(f"{where}: not UTF-8 text: {error}") from None
    return parse_json(text, where)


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
