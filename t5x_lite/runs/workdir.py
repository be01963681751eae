"""A work directory: taking it, refusing another experiment's, and recording this one."""

import contextlib
import importlib.metadata
import pathlib
import re
import shlex
import subprocess
import sys
import uuid
from collections.abc import Iterator
from typing import Any, NoReturn

from t5x_lite import config as configs
from t5x_lite.artifact import Artifact, Weights
from t5x_lite.errors import UserError
from t5x_lite.io import files
from t5x_lite.runs import setup
from t5x_lite.runs.storage import checkpoints, checksums, metric_log, native, tensors
from t5x_lite.runtime import hosts, lock

RESULTS = "results.json"
_LIBRARIES = ("t5x-lite", "jax", "flax", "optax", "orbax-checkpoint", "numpy", "sacrebleu")
# Keys that say where something lies. What counts is its content.
_DATA_PLACES = {
    *("data.train", "distill.teacher", "distill.data"),
    *("back_translation.model", "back_translation.data"),
}
_PLACES = {*_DATA_PLACES, "init_from", "vocab.path"}
# What bundled recipes held in format 3. The command that began such a run still resumes it.
_FORMER_RECIPES: dict[str, dict[str, Any]] = {
    "multi30k_fast": {"train.steps": 2000, "optimizer.learning_rate": 5e-3},
    "wmt_big_muon": {"optimizer.learning_rate": 1e-3, "optimizer.options": {}},
}


def default(config: configs.Config) -> str:
    return f"runs/{config.name}"


def shared_settings(config: configs.Config) -> dict[str, Any]:
    """The keys that every host of a run must have alike."""
    own = ("hosts.", "data.cache_dir", "data.tfds_dir")
    return {key: x for key, x in configs.flatten(config).items() if not key.startswith(own)}


def _check_shared(workdir: files.Path) -> None:
    probe = workdir / f".shared-{hosts.exchange(uuid.uuid4().hex)[0]}"
    with hosts.leader_first():
        if hosts.is_leader():
            files.write(probe, "")
    seen = hosts.exchange(probe.exists())
    if hosts.is_leader():
        probe.unlink()
    if not all(seen):
        raise UserError(
            f"Process {seen.index(False)} does not see process 0's work directory. All hosts need "
            "the same --workdir: a gs:// path or a shared file system."
        )


@contextlib.contextmanager
def claim(workdir: files.Path) -> Iterator[lock.Confirm]:
    if files.is_bucket(workdir) and (odd := re.search(r"[][*?#]", str(workdir))):
        raise UserError(
            f"Cannot use {workdir} as a work directory: in a bucket, {odd[0]} stands for a "
            "pattern or a version. Choose a name without it."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.bucket_faults(workdir))
        try:
            with files.bucket_faults(workdir):
                held = (
                    lock.hold(workdir)
                    if hosts.is_leader()
                    else contextlib.nullcontext(lambda: None)
                )
                confirm = stack.enter_context(held)
        except UserError:
            raise
        except Exception as error:  # A bucket's refusals are no OSErrors.
            reason = "no such bucket" if isinstance(error, FileNotFoundError) else error
            reason = reason if files.is_bucket(workdir) else error
            raise UserError(f"Cannot use {workdir} as a work directory: {reason}") from None
        if hosts.count() > 1:
            _check_shared(workdir)
        yield confirm


def _refuse_to_overwrite(file: files.Path) -> NoReturn:
    raise UserError(f"{file} belongs to no run of ours and would be lost. Use another --workdir.")


def _lacked(record: dict[str, Any]) -> list[str]:
    """The config keys that did not exist when a run began."""
    today = configs.flatten(configs.from_dict(record["config"]))
    return sorted(
        {*record.get("keys_lacked", ()), *today.keys() - configs.flatten(record["config"])}
    )


def restore_grown(config: configs.Config, record: dict[str, Any]) -> None:
    """Gives `config`, in place, the lengths that grew to fit the data when the run began."""
    grown, keys = record.get("grown", {}).items(), configs.keys_of(config)
    free = {k: x for k, x in grown if k in keys and not configs.is_set_by_user(config, k)}
    configs.assign(config, free)


def as_begun(config: configs.Config, record: dict[str, Any]) -> configs.Config:
    """`config` for resuming a run: newer keys that nobody set keep what they implied then."""
    stored = configs.from_dict(record["config"])
    config = configs.as_begun(config, stored, _lacked(record))
    if _lacked(record):  # The run is of an earlier release.
        then = configs.flatten(stored)
        for key, value in _FORMER_RECIPES.get(stored.name, {}).items():
            if then[key] == value and not configs.is_set_by_user(config, key):
                group, name = key.split(".")
                config[group][name] = value
    restore_grown(config, record)
    setup.inherit(config, stored)
    return config


def _remedy(workdir: files.Path) -> str:
    remedy = "Train in another --workdir."
    if checkpoints.steps(workdir) or (workdir / tensors.FILENAME).exists():
        flag = f"--config.init_from={shlex.quote(str(workdir))}"
        remedy += f" To start it from this run's weights, add {flag}"
    return remedy


def _origin(weights: Weights | None) -> str | None:
    """A fingerprint of the weights that a new run starts from."""
    return files.fingerprint(checksums.of(weights.arrays)) if weights else None


def _note_start(workdir: files.Path, model: Artifact) -> dict[str, Any]:
    """Stores a pretrained pooler, which must outlive a task that has none, such as masked LM."""
    weights = model.preload()
    kept = {k: x for k, x in (weights.arrays if weights else {}).items() if k.startswith("pooler/")}
    if kept:
        tensors.write(workdir / native.KEPT, kept)
    return {"origin": _origin(weights), "kept_checksums": checksums.of(kept)}


def _only_moved(workdir: files.Path, record: dict[str, Any], config: configs.Config) -> bool:
    """Whether `init_from` and `vocab.path` give what the run began with."""
    new_start = config.init_from != record["config"]["init_from"]
    if new_start and not (config.init_from and record.get("origin")):
        return False
    then, now = native.describe(workdir, record), setup.describe(config)
    if (then.vocab and then.vocab.fingerprint()) != (now.vocab and now.vocab.fingerprint()):
        return False
    return not new_start or (then.shape == now.shape and _origin(now.preload()) == record["origin"])


def _check_same_experiment(
    workdir: files.Path, record: dict[str, Any], config: configs.Config
) -> None:
    """But for the training data, which `record` checks once it has been read."""
    config = as_begun(config, record)
    listed = configs.differences(configs.from_dict(record["config"]), config)
    changes = {change.partition(":")[0]: change for change in listed}
    # A teacher may move, but not come or go: its distribution leaves no trace in the data.
    same_kind = bool(config.distill.teacher) == bool(
        record["config"].get("distill", {}).get("teacher")
    )
    if same_kind and changes.keys() <= _DATA_PLACES:
        return
    if same_kind and changes.keys() <= _PLACES and _only_moved(workdir, record, config):
        return
    listing = "".join(f"  {change}\n" for change in changes.values())
    raise UserError(
        f"{workdir} holds another experiment:\n{listing}{_remedy(workdir)}\n"
        "To resume it as it was, give --workdir without --config."
    )


def _check_same_data(
    workdir: files.Path, record: dict[str, Any], config: configs.Config, contents: list[str]
) -> None:
    then = record["data_fingerprints"]
    if then == contents:
        return
    sources = [[x for x in each if not x.startswith("without ")] for each in (then, contents)]
    if sources[0] == sources[1]:
        problem = "data.eval or data.test, which data.drop_overlap keeps out of training,"
    elif config.distill.teacher or config.back_translation.model:
        problem = "data.train, of the teacher, or of the unlabelled text outside the scored sets"
    else:
        problem = f"data.train ({config.data.train}, then {record['config']['data']['train']})"
    raise UserError(
        f"The content of {problem} has changed since {workdir} began: {then} -> {contents}.\n"
        + _remedy(workdir)
    )


def earlier_run(workdir: files.Path, config: configs.Config) -> dict[str, Any] | None:
    """The record of the run to resume. One that never saved starts afresh."""
    record = native.read_record(workdir)
    trained = bool(checkpoints.steps(workdir))
    foreign = not record and (trained or (workdir / native.RECORD).exists())
    exported = not trained and (workdir / tensors.FILENAME).exists()
    if foreign or exported or (record and "data_fingerprints" not in record):
        raise UserError(f"{workdir} holds a model but is no run of ours. {_remedy(workdir)}")
    if not record:
        for name in (metric_log.FILENAME, RESULTS):
            if (workdir / name).exists():
                _refuse_to_overwrite(workdir / name)
        return None
    if not trained and (workdir / RESULTS).exists():
        raise UserError(
            f"{workdir} holds a finished run without its checkpoints, and training would replace "
            f"its metrics and results. {_remedy(workdir)}"
        )
    checkpoints.best(workdir)  # Damage to it, or to the log, is reported before data is prepared.
    if metric_log.read(workdir) or trained:
        _check_same_experiment(workdir, record, config)
    return record if trained else None


def _git_commit() -> str | None:
    checkout = pathlib.Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return (
                subprocess.check_output(command, cwd=checkout, stderr=subprocess.DEVNULL)
                .decode()
                .strip()
            )
    return None


def record(
    workdir: files.Path,
    model: Artifact,
    contents: list[str],
    earlier: dict[str, Any] | None,
    grown: dict[str, int],
) -> None:
    """Writes the vocabulary and `config.json`.

    `contents` fingerprints the training data, and `grown` has the keys that were raised to fit it.
    """
    found = native.read_record(workdir)
    begun = earlier or (found if metric_log.read(workdir) else None)
    if begun:
        _check_same_data(workdir, begun, model.config, contents)
    if not hosts.is_leader():
        return
    if (words := model.vocab) and not found:
        file = workdir / words.filename
        if file.exists() and file.read_bytes() != words.serialize():
            _refuse_to_overwrite(file)
    versions = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if earlier:
        start = {name: earlier.get(name) for name in ("origin", "kept_checksums")}
    else:
        start = _note_start(workdir, model)
    native.write_record(
        workdir,
        model,
        data_fingerprints=contents,
        **start,
        grown=grown,
        keys_lacked=_lacked(earlier) if earlier else [],
        command=sys.argv,
        git_commit=_git_commit(),
        versions=versions,
    )
