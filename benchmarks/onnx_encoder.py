"""An embedder's ONNX export against sentence-transformers, as commands, from start to exit.

t5x-lite export MODEL EXPORT --format=onnx --quantize=int8
python -m benchmarks.onnx_encoder MODEL EXPORT newstest2014.en [--lines=2000]

Each reads a file of lines and writes a .npy file. Downloading and exporting are not timed.
"""

import argparse
import functools
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.timing import race
from t5x_lite.io import files

PEER = """
import sys, numpy, sentence_transformers
model, lines, out = sys.argv[1:]
texts = open(lines, encoding="utf-8").read().split("\\n")
numpy.save(out, sentence_transformers.SentenceTransformer(model, device="cpu").encode(texts))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "export", "text"):
        parser.add_argument(name)
    parser.add_argument("--lines", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    lines = list(files.read_lines(args.text))[: args.lines]

    def run(*words: object, offline: str = "1") -> float:
        env = os.environ | {"HF_HUB_OFFLINE": offline}
        subprocess.run([sys.executable, *map(str, words)], env=env, check=True, capture_output=True)
        return len(lines)

    with tempfile.TemporaryDirectory() as folder:
        text, ours, theirs = (pathlib.Path(folder, x) for x in ("in.txt", "a.npy", "b.npy"))
        text.write_text(lines[0], encoding="utf-8")
        run("-c", PEER, args.model, text, theirs, offline="0")  # This downloads the model.
        text.write_text("\n".join(lines), encoding="utf-8")
        predict = "-m", "t5x_lite", "predict", args.export, f"--input={text}", f"--output={ours}"
        contenders = {
            "t5x_lite": functools.partial(run, *predict),
            "sentence-transformers": functools.partial(run, "-c", PEER, args.model, text, theirs),
        }
        race("Lines a second", contenders, args.rounds)
        first, second = np.load(ours), np.load(theirs)
    cosines = (first * second).sum(1) / np.prod(np.linalg.norm([first, second], axis=2), axis=0)
    print(f"Largest difference {abs(first - second).max():.2g}, mean cosine {cosines.mean():.4f}")


if __name__ == "__main__":
    main()
