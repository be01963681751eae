"""Installing as a stranger would. These download packages."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from uv import find_uv_bin


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(origin, tmp_path):
    def call(*words):
        env = {key: x for key, x in os.environ.items() if key not in ("PYTHONPATH", "XLA_FLAGS")}
        done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    uv, package = find_uv_bin(), f"git+file://{ROOT}"
    if origin == "wheel":
        call(uv, "build", "--wheel", "--out-dir=.", ROOT)
        (package,) = tmp_path.glob("*.whl")
    call(uv, "venv", "--python", sys.executable, "venv")
    call(uv, "pip", "install", "--python=venv", package)
    assert not {"torch", "tensorflow"} & set(call(uv, "pip", "list", "--python=venv").split())
    output = call(
        "venv/bin/t5x-lite", "train", "--config=demo", "--json", "--config.train.steps=20"
    )
    assert json.loads(output)["test"]["examples"] == 200
    shutil.rmtree(tmp_path / "venv")
