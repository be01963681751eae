"""`t5x-lite train` reads the config from the flags, and calls `api.train.train`."""

import argparse

from t5x_lite import config as configs
from t5x_lite.cli import flags
from t5x_lite.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser, required=False)
    purpose = "the run's folder (default: runs/RECIPE); without --config, resume the run there"
    parser.add_argument("--workdir", metavar="DIR", help=purpose)
    flags.add_trust(parser)
    flags.add_json(parser)


def _saved_config(args: argparse.Namespace) -> configs.Config:
    from t5x_lite.api.opening import check_trust
    from t5x_lite.io import files
    from t5x_lite.runs.storage import native

    record = native.read_record(files.path(args.workdir))
    if record is None:
        raise UserError(f"There is no run to resume in {args.workdir}. Give --config=RECIPE.")
    config = configs.from_dict({key: x for key, x in record["config"].items() if key != "hosts"})
    check_trust(config, args.trust_task, args.workdir)
    return config


def run(args: argparse.Namespace) -> None:
    if not (args.config or args.workdir):
        raise UserError(f"Give --config: a file, or one of {', '.join(configs.recipes())}.")
    config = configs.load(args.config or _saved_config(args), args.overrides)
    from t5x_lite.api.train import train
    from t5x_lite.runtime import hosts

    with hosts.chatter_to_stderr():
        results = train(config, args.workdir)
    flags.print_results(results, args.json)
