"""Draws a run's training loss and one evaluation metric. Needs matplotlib.

python examples/plot_curves.py runs/multi30k bleu curves.png
"""

import argparse

from matplotlib.figure import Figure

from t5x_lite.training import metric_log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("workdir", "metric", "picture"):
        parser.add_argument(name)
    args = parser.parse_args()
    lines = metric_log.read(args.workdir)
    steps = [line for line in lines if "loss" in line]
    scores: dict[str, dict[int, float]] = {}
    for line in lines:
        for name, values in line.get("eval", {}).items():
            if args.metric in values:
                scores.setdefault(name, {})[line["step"]] = values[args.metric]
    if not scores:
        parser.error(f"{args.workdir} has no evaluation with {args.metric!r}")

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot([line["step"] for line in steps], [line["loss"] for line in steps])
    left.set(xlabel="step", title="training loss")
    for name, by_step in scores.items():
        right.plot(list(by_step), list(by_step.values()), "o-", label=name)
    right.set(xlabel="step", title=args.metric)
    right.legend()
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
