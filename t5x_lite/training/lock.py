"""One trainer a work directory. A killed one never blocks its own restart."""

import contextlib
import fcntl
import json
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from t5x_lite import files
from t5x_lite.errors import UserError

log = logging.getLogger(__name__)
LEASE_SECONDS = 30.0


def _refusal(workdir: files.Path) -> UserError:
    return UserError(f"Another run is training in {workdir}. Stop it, or use another --workdir.")


@contextlib.contextmanager
def _file_lock(workdir: files.Path) -> Iterator[None]:
    """The kernel releases it when its holder dies."""
    with open(workdir / ".lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _refusal(workdir) from None
        except OSError as error:
            log.warning("This file system has no locks (%s): start only one run here.", error)
        yield


@contextlib.contextmanager
def _lease(workdir: files.Path) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting a file. Clocks need not agree."""
    file, owner = workdir / ".lease", f"{socket.gethostname()} {uuid.uuid4().hex}"

    def read() -> Any:
        try:
            return json.loads(file.read_text())
        except FileNotFoundError:
            return None

    def renew() -> None:
        files.write_json(file, {"owner": owner, "time": time.time()})

    if (found := read()) is not None:
        log.info("Waiting %d s to see whether the last run here is still alive", LEASE_SECONDS)
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline and (now := read()) is not None:
            if now != found:
                raise _refusal(workdir)
            time.sleep(LEASE_SECONDS / 30)
    renew()
    time.sleep(LEASE_SECONDS / 15)  # Of two runs that start together, the later writer wins.
    if (read() or {}).get("owner") != owner:
        raise _refusal(workdir)
    released = threading.Event()

    def keep() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            try:
                renew()
            except Exception as error:  # The next attempt may well succeed.
                log.warning("Could not renew the lease on %s: %s", workdir, error)

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        file.unlink(missing_ok=True)


def hold(workdir: files.Path) -> contextlib.AbstractContextManager[None]:
    return _lease(workdir) if files.is_bucket(workdir) else _file_lock(workdir)
