"""Runs of the command line that a test can watch, signal and kill: alone, or as a pod.

Importing JAX and Orbax costs more than a tiny run, so runs are forked from a server that has
imported them and done nothing else. `fresh=True` starts an interpreter, as a user would.
"""

import atexit
import contextlib
import json
import multiprocessing
import os
import pathlib
import pkgutil
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time

import support

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["t5x_lite.api.train", "t5x_lite.api.evaluate", "pytest"])
PATIENCE = 1200  # Seconds. Only a hang, or a very busy machine, gets there.


def _child(args, env, devices, out, err, constants, file_limit):
    import jax

    from t5x_lite.cli.main import entry

    os.environ.update(env)
    for descriptor, name in ((1, out), (2, err)):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY), descriptor)
    sys.stdout, sys.stderr = (open(x, "w", buffering=1, closefd=False) for x in (1, 2))  # noqa: SIM115
    jax.config.update("jax_num_cpu_devices", devices)
    for name, value in constants.items():
        module, _, constant = name.rpartition(".")
        setattr(pkgutil.resolve_name(module), constant, value)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    try:
        entry(args)
    finally:
        atexit._run_exitfuncs()  # A forked process would skip JAX's goodbye to its peers.


class Run:
    """`t5x-lite ARGS`. `constants` sets module constants, such as waiting times, by full name."""

    def __init__(
        self, *args, env=None, devices=1, fresh=False, constants=None, file_limit=0, stderr=None
    ):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (pathlib.Path(self._folder.name, name) for name in ("out", "err"))
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | (env or {})
        with self._out.open("w") as out, self._err.open("w") as err:
            if fresh:
                process = subprocess.Popen(support.command(*args), env=env, stdout=out, stderr=err)
                self._status = process.poll
            else:
                streams = self._out, stderr or self._err
                details = list(map(str, args)), env, devices, *streams, constants or {}, file_limit
                process = _FORKS.Process(target=_child, args=details)
                process.start()
                self._status = lambda: process.exitcode
        self._pid = process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send(signal.SIGKILL)
        self.wait()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def running(self):
        return self._status() is None

    def send(self, number):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def until(self, condition):
        """Waits, while the run lasts, for a function to hold or for a text to be logged."""
        deadline = time.monotonic() + PATIENCE
        while True:
            running = self.running
            if condition() if callable(condition) else condition in self.stderr:
                return
            assert running and time.monotonic() < deadline, self.stderr
            time.sleep(0.005)

    def wait(self):
        self.until(lambda: not self.running)
        return self._status()

    def ends(self, status, *texts):
        """Checks the exit status, what was logged, and that it was said without a traceback."""
        assert self.wait() == status, self.stderr
        for text in texts:
            assert text in self.stderr, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        return self


def finish(*args, status=0, says=(), **options):
    with Run(*args, **options) as run:
        return run.ends(status, *says)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def pod(commands, count=None, env=None, **options):
    """One process for each list of arguments, of `count` that the coordinator waits for."""
    shared = (env or {}) | {
        "T5X_LITE_COORDINATOR": f"127.0.0.1:{free_port()}",
        "T5X_LITE_PROCESS_COUNT": str(count or len(commands)),
    }
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Run(*args, env=shared | {"T5X_LITE_PROCESS_ID": str(at)}, **options)
            )
            for at, args in enumerate(commands)
        ]


def train(workdir, task="masked_lm", **changes):
    """The arguments of a tiny run. Its rate depends on the step alone, not on the run's length."""
    changes = {"optimizer__schedule": "rsqrt"} | changes
    return ["train", *support.tiny_flags(task, **changes), f"--workdir={workdir}"]


def in_process(args):
    from t5x_lite.cli.main import main

    return main(list(map(str, args)))


def lines(workdir):
    file = pathlib.Path(workdir, "metrics.jsonl")
    return [json.loads(x) for x in file.read_text().split("\n")[:-1]] if file.exists() else []


def curve(workdir):
    """The logged steps in order, each with its loss and gradient norm."""
    return [(x["step"], x["loss"], x["grad_norm"]) for x in lines(workdir) if "loss" in x]


def saved(workdir):
    folder = pathlib.Path(workdir, "checkpoints")
    return sorted(int(x.name) for x in folder.glob("*") if x.name.isdigit())


def results(workdir):
    return json.loads(pathlib.Path(workdir, "results.json").read_text())


def arrays(workdir, step):
    """Every array of a checkpoint, optimiser included, read by Orbax and not by our code."""
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    from flax.traverse_util import flatten_dict

    folder, reader = pathlib.Path(workdir, "checkpoints", str(step)), ocp.PyTreeCheckpointer()
    shapes = reader.metadata(folder).item_metadata.tree
    how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
    return flatten_dict(reader.restore(folder, restore_args=how), sep="/")


def bits(workdir, step):
    return {name: array.tobytes() for name, array in arrays(workdir, step).items()}


def snapshot(folder):
    files = filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
