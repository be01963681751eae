"""The `t5x-lite` command. A subcommand's module is imported only when it is run."""

import argparse
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from t5x_lite import compiling, runtime
from t5x_lite import config as configs
from t5x_lite.cli import out_of_memory
from t5x_lite.errors import Error, Interrupted, is_out_of_memory
from t5x_lite.runtime.logs import show_logs

COMMANDS = {
    "train": "train a recipe, or resume it",
    "eval": "score a run, or a recipe's starting weights",
    "inspect": "show data statistics and one batch as text",
    "prepare": "build the vocabulary and token store ahead of a run",
    "clean": "remove the noisy pairs of a parallel corpus",
    "sweep": "train a grid, or random draws, of any config keys",
    "compare": "tabulate runs, with the significance of their differences",
    "check": "test that this machine's devices are right and fast",
    "plan": "compile for a TPU without one: memory, FLOPs, estimated time",
    "launch": "create, run on, watch and delete TPU VMs with gcloud",
    "translate": "translate standard input, line for line",
    "generate": "continue each line of standard input with a language model",
    "score": "give the log-probability of each pair of source and target",
    "predict": "add predictions to a table or text file, or answer JSON instances",
    "submit": "write the files of a GLUE submission",
    "bleu": "score translations with sacrebleu",
    "export": "write a model in our format, or for Hugging Face, CTranslate2, ONNX or TensorFlow",
    "serve": "answer predictions over HTTP",
    "legacy": "run the TensorFlow tutorials' commands",
}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="t5x-lite",
        description="Transformers, BERT and T5 in JAX, from one CPU to a TPU pod.",
        epilog=f"Recipes for --config: {', '.join(configs.recipes())}",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"t5x_lite.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    overrides: list[str] = []
    rest: list[str] = []
    for word, previous in zip(argv, ["", *argv], strict=False):
        if word.startswith("--config."):
            overrides.append(word)
        elif previous.startswith("--config.") and "=" not in previous and word[:2] != "--":
            overrides[-1] += f"={word}"
        else:
            rest.append(word)
    args = parser.parse_args(rest)
    if overrides and not hasattr(args, "overrides"):
        parser.error(f"{args.command} takes no config, so it cannot take {overrides[0]}")
    args.overrides = overrides
    return args


def _is_interrupt(error: BaseException | None) -> bool:
    """A library that is being imported may wrap the interrupt in an error of its own."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _is_interrupt(error.__cause__)
    )


def _report(error: BaseException) -> int:
    if isinstance(error, BrokenPipeError):  # As in `t5x-lite inspect | head`.
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except BrokenPipeError:  # Python would try once more as it exits, and complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 128 + signal.SIGPIPE  # Not 0: the reader may have left in the middle of a run.
    if isinstance(error, Error | OSError):
        print(error if isinstance(error, Interrupted) else f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return getattr(error, "exit_status", 1)


def _unraisable(lost: Any) -> None:
    # Python drops an interrupt that lands in a finaliser, or in JAX's hook in the collector.
    if isinstance(lost.exc_value, KeyboardInterrupt):
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
        signal.setitimer(signal.ITIMER_REAL, 0.05)  # Once this hook has returned.
    elif str(lost.exc_value) != "Event loop is closed":  # Once an array, after a failed save.
        sys.__unraisablehook__(lost)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parse(words)
        show_logs()
        args.run(args)
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as raised:
        error = Interrupted("Stopped.") if _is_interrupt(raised) else raised
        if is_out_of_memory(error):
            error = out_of_memory.explained(error, command="".join(words[:1]))
        if hosts := sys.modules.get("t5x_lite.runtime.hosts"):
            error = hosts.explain(error)
        status = getattr(error, "exit_status", 1)
        try:
            status = _report(error)
        finally:  # The log may be on the disk that is full.
            if hosts:
                hosts.abandon(error, status)
        return status
    return 0


def entry(argv: Sequence[str] | None = None) -> NoReturn:
    """`main` as a process."""
    runtime.dedicate()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for number in (signal.SIGTERM, signal.SIGINT):  # A script's `&` would have SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _unraisable
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    status = main(argv)
    if status and compiling.is_running():
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
