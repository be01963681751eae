"""t5x-lite export"""

import argparse

from t5x_lite.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, local or gs://")
    parser.add_argument("--format", default="native", choices=("native", "hf", "saved_model"))


def run(args: argparse.Namespace) -> None:
    from t5x_lite.api.export import export

    export(args.model, args.out, args.format, args.checkpoint, args.overrides)
    print(args.out)
