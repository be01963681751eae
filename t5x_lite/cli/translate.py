"""t5x-lite translate"""

import argparse

from t5x_lite.cli import flags

_DECODE = {
    "beam_size": (int, "1 is greedy"),
    "alpha": (float, "the length penalty"),
    "temperature": (float, "above 0, sample"),
    "top_k": (int, "sample among this many tokens"),
    "seed": (int, "of sampling"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_input(parser)
    parser.add_argument("--prefix", help="text to put before every line, as T5 expects")
    purpose = "print N lines for each: its number, a score and a translation, between tabs"
    parser.add_argument("--n-best", type=int, metavar="N", help=purpose)
    for name, (kind, purpose) in _DECODE.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, help=purpose)
    flags.add_trust(parser)


def run(args: argparse.Namespace) -> None:
    from t5x_lite import files

    lines = list(files.read_lines(args.input, args.encoding))
    from t5x_lite.api.model import load

    model = load(args.model, args.checkpoint, args.overrides, args.trust_task)
    decode = {name: value for name in _DECODE if (value := getattr(args, name)) is not None}
    for number, output in enumerate(model.translate(lines, args.prefix, args.n_best, **decode), 1):
        if args.n_best:
            print(*(f"{number}\t{score:.4f}\t{text}" for text, score in output), sep="\n")
        else:
            print(output)
