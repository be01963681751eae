"""A dev score against wall time, for recipes that take turns on the machine.

python -m benchmarks.time_to_quality MULTI30K multi30k@OLD_CHECKOUT multi30k_fast --plot=bleu.png

A recipe runs as its `train.py` command does, from empty caches: the time includes imports, the
vocabulary, compiling and its own scoring. `@FOLDER` runs it on the code in that folder, and
"RECIPE KEY=VALUE ..." sets keys for it alone. The checkpoints that make the curves are scored
afterwards, untimed.
"""

import argparse
import functools
import json
import os
import pathlib
import sys

from matplotlib.figure import Figure

from benchmarks.timing import take_turns

MULTI30K = "train", "val", "test_2016_flickr"
Curve = list[tuple[float, float]]  # Seconds, and the dev score.


def train(contender: str, workdir: pathlib.Path, flags: list[str]) -> None:
    """t5x_lite is imported only here, once it is known which one."""
    name, *own = contender.split()
    recipe, _, checkout = name.partition("@")
    flags = [*flags, *(f"--config.{setting}" for setting in own)]
    sys.path.insert(0, checkout or ".")
    os.environ["T5X_LITE_CACHE"] = str(workdir.with_suffix(".cache"))
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    from t5x_lite.cli.main import main

    if main(["train", f"--config={recipe}", f"--workdir={workdir}", *flags]):
        raise RuntimeError(f"{contender} failed")


def dev_score(workdir: pathlib.Path, step: int, metric: str, examples: int) -> float:
    import t5x_lite

    overrides = {"data.test": "", "eval.max_examples": examples}
    (scores,) = t5x_lite.evaluate(workdir, str(step), overrides=overrides).values()
    return float(scores[metric])


def draw(curves: dict[str, Curve], file: str, label: str) -> None:
    figure = Figure(figsize=(6.4, 3.2), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="minutes", ylabel=label)
    for name, curve in curves.items():
        minutes, bleu = [seconds / 60 for seconds, _ in curve], [score for _, score in curve]
        axes.plot(minutes, bleu, marker="o", markersize=4, label=name)
        end = minutes[-1], bleu[-1]
        axes.annotate(f"{bleu[-1]:.1f}", end, (0, 6), textcoords="offset points", ha="center")
    axes.margins(y=0.15)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder, by default with Multi30k's raw files")
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--out", type=pathlib.Path, default="runs/time_to_quality")
    parser.add_argument("--every", type=int, default=400, help="steps between a curve's points")
    purpose = "each one's seconds a turn, in about the ratio of their times"
    parser.add_argument("--turns", type=float, nargs="+", default=(6, 3), help=purpose)
    purpose = "the training, dev and test sets in that folder"
    parser.add_argument("--splits", nargs="+", default=MULTI30K, help=purpose)
    parser.add_argument("--metric", default="bleu")
    parser.add_argument("--examples", type=int, default=0, help="for a curve's points; 0 for all")
    parser.add_argument("--plot")
    args, flags = parser.parse_known_args()
    if args.out.exists() or len(args.turns) != len(args.contenders):
        parser.error("Give a new folder as --out, and one of --turns for each contender.")
    splits = zip(("train", "eval", "test"), args.splits, strict=False)
    flags += [f"--config.data.{key}={args.data}/{split}" for key, split in splits]
    flags += [f"--config.train.checkpoint_every={args.every}", "--config.train.keep_checkpoints=99"]
    workdirs = [args.out / str(index) for index in range(len(args.contenders))]
    saved_at: list[dict[int, float]] = [{} for _ in workdirs]

    def note_checkpoints(index: int, seconds: float) -> None:
        for folder in workdirs[index].glob("checkpoints/*"):
            if folder.name.isdigit():
                saved_at[index].setdefault(int(folder.name), seconds)

    runs = list(zip(args.contenders, workdirs, strict=True))
    jobs = [functools.partial(train, *run, flags) for run in runs]
    times = [seconds for seconds, _ in take_turns(jobs, args.turns, note_checkpoints)]
    for (name, workdir), seconds in zip(runs, times, strict=True):
        results = json.loads((workdir / "results.json").read_text())
        scores = ", ".join(f"{split} {x[args.metric]:.2f}" for split, x in results.items())
        share = seconds / times[0]
        print(f"{name}: {seconds:.0f} s, {share:.2f} of the first's; {scores}", flush=True)

    curves = {}
    for (name, workdir), steps in zip(runs, saved_at, strict=True):
        curve = [
            (seconds, dev_score(workdir, step, args.metric, args.examples))
            for step, seconds in sorted(steps.items())
        ]
        print(name, "; ".join(f"{seconds:.0f} s {score:.2f}" for seconds, score in curve))
        curves[name.split()[0].partition("@")[0]] = curve
    if args.plot:
        metric = "BLEU" if args.metric == "bleu" else args.metric
        draw(curves, args.plot, f"{metric} on {pathlib.Path(args.splits[1]).name}")


if __name__ == "__main__":
    main()
