"""t5x-lite bleu"""

import argparse

from t5x_lite.cli import flags
from t5x_lite.config.keys import KEYS
from t5x_lite.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hypotheses", metavar="HYPOTHESES", help="one a line; - for standard input")
    parser.add_argument("references", metavar="REFERENCE", nargs="+")
    key = KEYS["eval.bleu_tokenizer"]
    parser.add_argument("--tokenize", default=key.default, choices=key.choices, help=key.doc)
    flags.add_encoding(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from t5x_lite.data.sources import side_by_side
    from t5x_lite.metrics import translation_scores

    rows = [lines for _, lines in side_by_side([args.hypotheses, *args.references], args.encoding)]
    if not rows:
        raise UserError(f"{args.hypotheses} is empty.")
    hypotheses, *references = zip(*rows, strict=True)
    scores = translation_scores(hypotheses, references, args.tokenize)
    rounded = {key: x if key == "signature" else f"{x:.2f}" for key, x in scores.items()}
    flags.print_table(scores if args.json else rounded, args.json)
