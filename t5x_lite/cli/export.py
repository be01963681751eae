"""t5x-lite export"""

import argparse

from t5x_lite.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, local or gs://")
    formats = ("native", "hf", "peft", "saved_model", "ctranslate2", "onnx")
    parser.add_argument("--format", default="native", choices=formats, help="default: native")
    purpose = "for ctranslate2 and onnx: smaller, and faster on a CPU"
    parser.add_argument("--quantize", choices=("int8",), help=purpose)
    purpose = "for ctranslate2: consider only likely tokens, learnt from SOURCE or from data.train"
    parser.add_argument("--shortlist", nargs="?", const=True, metavar="SOURCE", help=purpose)


def run(args: argparse.Namespace) -> None:
    from t5x_lite.api.export import export

    options = {"quantize": args.quantize, "shortlist": args.shortlist or False}
    export(args.model, args.out, args.format, args.checkpoint, args.overrides, **options)
    print(args.out)
