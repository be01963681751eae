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
import shutil
import string
import sys
import tempfile
import unicodedata
import urllib.error
import urllib.parse
import urllib.request
import uuid
import zlib
from collections.abc import Iterator
from http.client import HTTPException
from typing import IO, Any, TextIO, TypeAlias

from etils import epath

from t5x_lite.errors import UserError, import_extra

log = logging.getLogger(__name__)
# Otherwise epath imports TensorFlow whenever it is installed.
os.environ.setdefault("EPATH_USE_TF", "0")

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]
MAX_LINE = 1_000_000  # characters
STDIN = "-"
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a Word file",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
}
# Bytes that cannot be decoded become NUL, which no text holds, so an error can name their line.
codecs.register_error("t5x_lite.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]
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


def _is_utf8(stream: IO[bytes]) -> bool:
    """Whether it is valid UTF-8 beyond ASCII, which text in other encodings all but never is."""
    chunks = codecs.iterdecode(iter(lambda: stream.read(2**20), b""), "utf-8")
    try:
        kinds = {("\0" in chunk, chunk.isascii()) for chunk in chunks}
    except UnicodeError:
        return False
    finally:
        stream.seek(0)
    return (False, False) in kinds and not any(has_nul for has_nul, _ in kinds)


def _line_end(text: TextIO) -> str:
    """A carriage return ends lines only in a file that has no line feed at all."""
    while chunk := text.read(MAX_LINE + 1):
        if "\n" in chunk:
            return "\n"
        if len(chunk) > MAX_LINE and "\r" not in chunk:  # Too long either way: read no further.
            break
    return "\r"


def _decoder(stream: IO[bytes], name: PathLike, encoding: str) -> TextIO:
    head = _peek(stream, 8)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {kind}. Unpack it, or save it as text, TSV or CSV.")
    # One setting covers all the files of a run, and often only some of them need it.
    if encoding != "utf-8" and _is_utf8(stream):
        encoding = "utf-8"
    try:
        text = io.TextIOWrapper(stream, _marked_encoding(head) or encoding, "t5x_lite.nul", "\n")
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16-le.") from None
    line_end = _line_end(text)
    text.seek(0)
    text.reconfigure(newline=line_end)
    return text


def read_raw_lines(name: PathLike, encoding: str = "utf-8", limit: int = MAX_LINE) -> Iterator[str]:
    """A text file's lines as they are written, without their ends."""
    number = 0
    with open_bytes(name) as stream:
        try:
            text = _decoder(stream, name, encoding)
            encoding = text.encoding.removesuffix("-sig")
            while line := text.readline(limit + 2):
                line = line.removesuffix("\n").removesuffix("\r")
                if "\0" in line:
                    raise UnicodeError
                number += 1
                if len(line) > limit:
                    raise UserError(f"{name}, line {number}: longer than {limit:,} characters.")
                yield line
        except UnicodeError:
            raise UserError(
                f"{name}, line {number + 1}: not {encoding} text. Save it as UTF-8, or name its "
                "encoding, such as cp1252 or utf-16-le, with data.encoding (--encoding in "
                "commands without a config)."
            ) from None


def clean(text: str) -> str:
    """Text as every reader hands it on: accents composed, no space around it."""
    # Files joined with cat keep a byte order mark where each began.
    return unicodedata.normalize("NFC", text.lstrip("\ufeff").strip())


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
