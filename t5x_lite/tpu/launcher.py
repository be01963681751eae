"""Starts a training run on every worker of a Cloud TPU, and keeps it going."""

from __future__ import annotations

import dataclasses
import logging
import re
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from t5x_lite.errors import UserError
from t5x_lite.files import cache_home
from t5x_lite.tpu import gcloud
from t5x_lite.tpu.job import SCRIPT, Job

log = logging.getLogger(__name__)

_STATUS_LINE = re.compile(r"^(\S+) (idle|running|finished|stopped|exited|lost)(?: (\w+))?$", re.M)
# A TPU in one of these states never becomes READY again by itself.
_DEAD_STATES = ("PREEMPTED", "TERMINATED")


@dataclasses.dataclass(frozen=True)
class Worker:
    """A line of `worker.sh status`. The detail is a running job's id, or an exit code."""

    host: str
    state: str
    detail: str

    def runs_other_than(self, job: Job) -> bool:
        return self.state == "running" and self.detail != job.id

    def __str__(self) -> str:
        return f"{self.host} {self.state} {self.detail}".strip()


@dataclasses.dataclass(frozen=True)
class Launcher:
    """The `launch` actions on one TPU. A dry run prints the commands and runs none."""

    tpu: gcloud.Tpu
    dry_run: bool = False

    def create(self, spec: gcloud.Spec) -> None:
        self._execute(self.tpu.create(spec))

    def run(self, job: Job) -> None:
        """Starts the job on every worker, unless it is running already."""
        if self.dry_run:
            # The files stay, so that the printed commands can be run as they are.
            self.start(job, job.stage(_cache(self.tpu.name)))
            return
        node = self._existing_node()
        with tempfile.TemporaryDirectory() as folder:
            self._ensure_running(job, job.stage(Path(folder)), node)

    def watch(self, job: Job, poll_seconds: float = 60, max_restarts: int = 3) -> None:
        """Runs the job to its end, through preemptions and up to `max_restarts` crashes."""
        _require_shared(job.workdir, "A preempted TPU loses its disk")
        if self.dry_run:
            self.run(job)
            self.status()
            return
        _deleted_mark(self.tpu).unlink(missing_ok=True)
        # Packed once: edits made during a week-long run must not reach it at a restart.
        with tempfile.TemporaryDirectory() as folder:
            files = job.stage(Path(folder))
            node = self._existing_node()
            if node.state not in _DEAD_STATES:
                self._ensure_running(job, files, node)
            watcher = _Watcher(self, job, files, node.spec, max_restarts)
            while True:
                try:
                    if outcome := watcher.poll():
                        print(outcome)
                        return
                except gcloud.GcloudError as error:
                    # No spot capacity, or no network on this side: both pass.
                    log.warning("%s\nTrying again in %g s.", error, poll_seconds)
                time.sleep(poll_seconds)

    def status(self) -> None:
        if self.dry_run:
            self._execute(self.tpu.list_zone())
            self._execute(self._ask("status"))
            return
        node = self._existing_node()
        spot = ", spot" if node.spec.spot else ""
        print(f"{self.tpu.name} {node.state} ({node.spec.accelerator}{spot})", flush=True)
        if node.state == "READY":
            print(*self.workers(node), sep="\n")

    def logs(self, worker: str = "all", lines: int = 40, follow: bool = False) -> None:
        arguments = [str(lines), "follow"] if follow else [str(lines)]
        self._execute(self._ask("logs", *arguments, worker=worker))

    def stop(self, timeout: int = 300, force: bool = False) -> None:
        arguments = [str(timeout), "force"] if force else [str(timeout)]
        self._execute(self._ask("stop", *arguments))

    def delete(self, ask: bool = True) -> None:
        if self.dry_run:
            self._execute(self.tpu.delete(ask))
            return
        # Without the mark, a watcher would take this for a preemption and pay for a new TPU.
        mark = _deleted_mark(self.tpu)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        try:
            self._execute(self.tpu.delete(ask))
        except UserError:
            mark.unlink()
            raise

    def start(self, job: Job, files: Sequence[Path]) -> None:
        """Sends, installs and starts, without a look at what is running."""
        self._execute(self.tpu.scp(files))
        # Two calls, so that no worker starts and waits for a peer whose install has failed.
        self._execute(self.tpu.ssh(shlex.join(["bash", SCRIPT, "install", job.python, job.extras])))
        self._execute(self.tpu.ssh(shlex.join(["bash", SCRIPT, "start", *job.command])))

    def workers(self, node: gcloud.Node) -> list[Worker]:
        reply = gcloud.execute(self._ask("status"), capture=True)
        # Keyed by host, because gcloud may have rerun the command on one of them.
        workers = {line[0]: Worker(*line) for line in _STATUS_LINE.findall(reply)}
        if len(workers) != node.workers:
            raise gcloud.GcloudError(
                f"{len(workers)} of {node.workers} workers answered: {reply!r}"
            )
        return [workers[host] for host in sorted(workers)]

    def node(self) -> gcloud.Node | None:
        return self.tpu.find(gcloud.execute(self.tpu.list_zone(), capture=True))

    def _ensure_running(self, job: Job, files: Sequence[Path], node: gcloud.Node) -> None:
        if node.state != "READY":
            dead = node.state in _DEAD_STATES
            remedy = "Add --watch to recreate it" if dead else "Try again once it is READY"
            raise UserError(f"{self.tpu.name} is {node.state}. {remedy}.")
        if node.workers > 1:
            _require_shared(job.workdir, f"The {node.workers} workers share no disk")
        running = [worker for worker in self.workers(node) if worker.state == "running"]
        if any(worker.runs_other_than(job) for worker in running):
            raise UserError(
                f"{self.tpu.name} is running another command. "
                f"End it first with `t5x-lite launch stop {self.tpu.name}`."
            )
        if len(running) == node.workers:
            log.info("This command is running already. To send new code, stop it first.")
            return
        if running:
            # Hosts join only at the start, so the missing ones cannot be added to the rest.
            log.info("Only %d of %d workers are running; restarting.", len(running), node.workers)
            self.stop(timeout=60, force=True)
        self.start(job, files)

    def _ask(self, *arguments: str, worker: str = "all") -> gcloud.Command:
        """A call of the worker script that also suits a TPU to which it was never sent."""
        call = shlex.join(["bash", SCRIPT, *arguments])
        return self.tpu.ssh(f'test -f {SCRIPT} || exec echo "$HOSTNAME idle"; {call}', worker)

    def _existing_node(self) -> gcloud.Node:
        if node := self.node():
            return node
        raise UserError(
            f"There is no TPU named {self.tpu.name} in {self.tpu.zone or 'the configured zone'}. "
            f"Check --zone and --project, or run `t5x-lite launch create {self.tpu.name}`."
        )

    def _execute(self, command: gcloud.Command) -> None:
        if self.dry_run:
            print(shlex.join(command))
        else:
            gcloud.execute(command)


@dataclasses.dataclass
class _Watcher:
    """Decides, from one look at the TPU and its workers, what a watched run needs."""

    launcher: Launcher
    job: Job
    files: Sequence[Path]
    spec: gcloud.Spec
    max_restarts: int
    restarts: int = 0

    def poll(self) -> str | None:
        """Acts on what it finds; returns the outcome once there is nothing left to watch."""
        tpu = self.launcher.tpu
        node = self.launcher.node()
        if node is None or node.state in _DEAD_STATES:
            if _deleted_mark(tpu).exists():
                return f"{tpu.name} was deleted."
            self._recreate(node)
            return None
        if node.state != "READY":
            log.info("%s is %s; waiting.", tpu.name, node.state)
            return None

        workers = self.launcher.workers(node)
        states = {worker.state for worker in workers}
        if "running" in states:
            replaced = any(worker.runs_other_than(self.job) for worker in workers)
            return f"{tpu.name} now runs another command." if replaced else None
        if states == {"finished"} or "stopped" in states:
            ending = "was stopped" if "stopped" in states else "finished"
            return f"The run {ending}. {tpu.name} is billed until you delete it."
        self._restart(workers)
        return None

    def _recreate(self, node: gcloud.Node | None) -> None:
        tpu = self.launcher.tpu
        log.warning("%s is %s; recreating it.", tpu.name, node.state if node else "gone")
        if node:
            gcloud.execute(tpu.delete(ask=False))
        self.launcher.create(self.spec)
        self.restarts = 0
        self.launcher.start(self.job, self.files)

    def _restart(self, workers: Sequence[Worker]) -> None:
        summary = "; ".join(map(str, workers))
        codes = [worker.detail for worker in workers]
        # Exit 75 is an orderly save on a signal, as before maintenance, and no fault of the run.
        self.restarts += any(code != "75" for code in codes)
        if "2" in codes or self.restarts > self.max_restarts:
            name = self.launcher.tpu.name
            cause = "refused its input" if "2" in codes else "keeps failing"
            raise UserError(
                f"The run {cause} ({summary}). See `t5x-lite launch logs {name}`. "
                f"{name} is billed until you delete it."
            )
        log.warning("The run ended early (%s); resuming it.", summary)
        self.launcher.start(self.job, self.files)


def _require_shared(workdir: str | None, reason: str) -> None:
    if workdir and workdir.startswith("gs://"):
        return
    if not (workdir and workdir.startswith("/")):
        raise UserError(f"{reason}, so the run needs --workdir=gs://BUCKET/FOLDER.")
    log.warning("%s, so %s must be on a network file system.", reason, workdir)


def _cache(name: str) -> Path:
    return Path(cache_home(), "launch", name)


def _deleted_mark(tpu: gcloud.Tpu) -> Path:
    return _cache(tpu.name) / "deleted"
