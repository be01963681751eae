"""t5x-lite predict"""

import argparse
import json

from t5x_lite.cli import flags
from t5x_lite.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_input(parser)
    flags.add_trust(parser)


def run(args: argparse.Namespace) -> None:
    from t5x_lite import files

    request = files.read_json(args.input, args.encoding)
    if not isinstance(request, dict) or "instances" not in request:
        raise UserError('The input must be {"instances": [...]}.')
    from t5x_lite.api.model import load

    model = load(args.model, args.checkpoint, args.overrides, args.trust_task)
    print(json.dumps({"predictions": model.predict(request["instances"])}, ensure_ascii=False))
