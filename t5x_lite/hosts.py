"""Joining the processes of a pod, and the little that they say to each other.

Messages go through the key-value store of `jax.distributed`, not through the devices, so they
never make a device wait, and a host can wait hours for the leader to prepare data.
"""

import contextlib
import itertools
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import distributed as _distributed
from jax._src import hardware_utils, xla_bridge

from t5x_lite.errors import Error, Interrupted, UserError

log = logging.getLogger(__name__)
_FAILED = "t5x_lite/failed"
_FAREWELL_SECONDS = 20
_rounds = itertools.count()


def _setting(value: Any, variable: str) -> Any:
    return os.environ.get(variable) if value in (None, "") else value


def _on_tpu_vm() -> bool:
    """Looks at the PCI bus, so that no other machine asks a metadata server for its peers."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    wanted = not platforms or "tpu" in platforms
    return wanted and hardware_utils.num_available_tpu_chips_and_device_id()[0] > 1


def _join(settings: Any) -> None:
    coordinator = _setting(settings.coordinator, "T5X_LITE_COORDINATOR")
    count = _setting(settings.count, "T5X_LITE_PROCESS_COUNT")
    index = _setting(settings.index, "T5X_LITE_PROCESS_ID")
    options: dict[str, Any] = {}
    if coordinator or count is not None or index is not None:
        numbers = str(count).isdigit() and str(index).isdigit() and int(index) < int(count)
        if not (coordinator and ":" in coordinator and numbers):
            raise UserError(
                "Several hosts need hosts.coordinator (HOST:PORT), hosts.count and a hosts.index "
                f"below the count; these are {coordinator!r}, {count!r} and {index!r}."
            )
        options = {
            "coordinator_address": coordinator,
            "num_processes": int(count),
            "process_id": int(index),
            "cluster_detection_method": "deactivate",
        }
        if coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = coordinator
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        options = {"cluster_detection_method": "slurm"}
    elif not _on_tpu_vm() or xla_bridge.backends_are_initialized():
        return  # One process, or a notebook that already uses its one host's devices.
    # A peer that never comes aborts the process from C++, so the reason has to be given first.
    log.info(
        "Waiting up to %d s (hosts.timeout) for all processes to join. If the run aborts here, "
        "one did not start or cannot reach the coordinator.",
        settings.timeout,
    )
    jax.config.update("jax_enable_preemption_service", False)  # We handle SIGTERM ourselves.
    jax.distributed.initialize(
        initialization_timeout=settings.timeout,
        heartbeat_timeout_seconds=settings.timeout,
        **options,
    )
    log.info("Joined. A process that is silent for %d s ends the run.", settings.timeout)


def start(settings: Any) -> None:
    """Joins the other processes, if any, and checks the devices. `settings` is `config.hosts`."""
    if not jax.distributed.is_initialized():
        _join(settings)
    if settings.platform and jax.default_backend() != settings.platform:
        raise UserError(
            f"hosts.platform is {settings.platform!r}, but JAX found only "
            f"{jax.default_backend()} devices. Install the [tpu] or [cuda] extra, and check "
            "that no other process holds the devices."
        )


def count() -> int:
    return jax.process_count()


def is_leader() -> bool:
    return jax.process_index() == 0


def _receive(client: Any, key: str) -> Any:
    while True:
        try:
            return json.loads(client.blocking_key_value_get(key, 1000))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise Error(f"Lost contact with process 0: {error}") from None
        for _, failure in client.key_value_dir_get(_FAILED):
            status, message = json.loads(failure)
            raise {kind.exit_status: kind for kind in (Error, UserError, Interrupted)}[status](
                message
            )


def exchange(value: Any = None) -> list[Any]:
    """Waits for every process and returns each one's JSON value, the leader's first."""
    if count() == 1:
        return [value]
    client: Any = _distributed.global_state.client
    turn, me = next(_rounds), jax.process_index()
    client.key_value_set(f"t5x_lite/{turn}/{me}", json.dumps(value))
    values = [_receive(client, f"t5x_lite/{turn}/{peer}") for peer in range(count())]
    if turn:  # Everyone has begun this turn, so everyone has read the last.
        client.key_value_delete(f"t5x_lite/{turn - 1}/{me}")
    return values


def agree(value: Any, what: str) -> None:
    values = exchange(value)
    if any(other != values[0] for other in values):
        listing = "\n".join(f"  process {index}: {other}" for index, other in enumerate(values))
        raise UserError(f"The hosts disagree on {what}:\n{listing}")


@contextlib.contextmanager
def leader_first() -> Iterator[None]:
    """The leader runs the block before the others, who then find what it cached."""
    if not is_leader():
        exchange()
    yield
    if is_leader():
        exchange()


def abandon(error: BaseException, status: int) -> None:
    """Ends one of several processes at once, telling the others why. Does nothing in a lone one.

    An ordinary exit would wait minutes for peers that are themselves waiting for this process.
    """
    state = _distributed.global_state
    if state.client is None or state.num_processes == 1:
        return
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        failure = json.dumps([status, f"Process {state.process_id} ended: {error}"])
        state.client.key_value_set(f"{_FAILED}/{state.process_id}", failure)
        # Process 0 runs the coordinator, without which the others abort before they can report.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while state.process_id == 0 and time.monotonic() < deadline:
            if len(state.client.key_value_dir_get(_FAILED)) == state.num_processes:
                break
            time.sleep(0.1)
    if state.process_id == 0:
        time.sleep(0.5)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
