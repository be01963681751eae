"""`metrics.jsonl` and TensorBoard's events. Only the leader writes them."""

import json
import os
import pathlib
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from t5x_lite import files, hosts

FILENAME = "metrics.jsonl"


def read(workdir: files.PathLike) -> list[dict[str, Any]]:
    """A run's lines, but for a last one that a kill cut short."""
    file = files.path(workdir) / FILENAME
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


class MetricLog:
    """A bucket cannot append, so there the files grow in a local folder and are uploaded again."""

    def __init__(self, workdir: files.Path, step: int) -> None:
        """Forgets the lines after `step`, which the run is about to repeat."""
        self._workdir, self._writers = workdir, {}
        lines = (
            [line for line in read(workdir) if line["step"] <= step] if hosts.is_leader() else []
        )
        scored = any(line["step"] == step and "eval" in line for line in lines)
        self.was_scored: bool = hosts.exchange(scored)[0]
        if not hosts.is_leader():
            return
        self._scratch = tempfile.TemporaryDirectory() if files.is_bucket(workdir) else None
        self._local = pathlib.Path(self._scratch.name if self._scratch else workdir)
        files.write(self._local / FILENAME, "".join(json.dumps(line) + "\n" for line in lines))
        for kind in ("train", "eval"):
            folder = self._local / "summaries" / kind
            folder.mkdir(parents=True, exist_ok=True)
            writer = self._writers[kind] = EventsWriter(str(folder / "events"), f".{os.getpid()}")
            # Tells TensorBoard to forget the same steps.
            writer.write_event(Event(step=step + 1, session_log=SessionLog(status="START")))

    def _write(self, kind: str, line: Mapping[str, Any], summaries: Sequence[Any]) -> None:
        if not hosts.is_leader():
            return
        with open(self._local / FILENAME, "a") as out:
            out.write(json.dumps(line) + "\n")
        for item in summaries:
            event = Event(wall_time=time.time(), step=line["step"], summary=item)
            self._writers[kind].write_event(event)
        self._writers[kind].flush()
        if self._scratch:
            for file in [self._local / FILENAME, *self._local.glob(f"summaries/{kind}/*")]:
                files.copy(file, self._workdir / file.relative_to(self._local))

    def training(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [summary.scalar(name, value) for name, value in values.items()]
        self._write("train", {"step": step, **values}, scalars)

    def evaluation(self, step: int, scores: Mapping[str, Any], samples: Sequence[str]) -> None:
        summaries = [
            summary.scalar(f"{name}/{metric}", value)
            for name, values in scores.items()
            for metric, value in values.items()
            if not isinstance(value, str)
        ]
        if samples:  # Indented, so that Markdown shows them as they are.
            lines = "\n\n".join(samples).splitlines()
            summaries.append(summary.text("samples", "".join(f"    {line}\n" for line in lines)))
        self._write("eval", {"step": step, "eval": scores}, summaries)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        if self._writers and self._scratch:
            self._scratch.cleanup()
