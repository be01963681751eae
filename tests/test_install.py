"""Installing as a stranger would. The slow tests download packages."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from support import ROOT
from uv import find_uv_bin

from t5x_lite.errors import install_command

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
RUN = "runs/demo"
# For each extra, a command that needs it.
NEEDS = {
    "ctranslate2": f"export {RUN} out --format=ctranslate2",
    "cuda": "train --config=demo --workdir=gpu --config.hosts.platform=gpu",
    "cuda12": "train --config=demo --workdir=gpu --config.hosts.platform=gpu",
    "gcs": f"export {RUN} gs://bucket/model",
    "onnx": "export classifier out --format=onnx",
    "plot": f"compare {RUN} --plot=curves.png",
    "rouge": f"eval --workdir={RUN} --config.eval.rouge=true",
    "serve": f"serve {RUN} --port=0",
    "tables": "prepare --config=bert_demo --config.data.train=table.xlsx",
    "tf": "export classifier out --format=saved_model",
    "torch": "export pickled out",
    "tpu": "plan --config=demo",
}


def test_every_extra_is_tried_below():
    assert set(NEEDS) == set(EXTRAS) - {"dev", "docs", "peers"}


def test_a_checkout_is_told_to_stay_editable():
    assert shlex.split(install_command("plot")) == ["pip", "install", "-e", f"{ROOT}[plot]"]


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Runs a program of a new environment that has no extra, and in which the demo has trained."""
    folder = tmp_path_factory.mktemp(request.param)

    def call(program, *words, status=0):
        env = {key: x for key, x in os.environ.items() if key not in ("PYTHONPATH", "XLA_FLAGS")}
        env["STORAGE_EMULATOR_HOST"] = "http://127.0.0.1:9"  # No bucket but on loopback.
        command = [folder / "venv/bin" / program, *words]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    uv, package = find_uv_bin(), f"git+file://{ROOT}"
    if request.param == "wheel":
        call(uv, "build", "--wheel", "--out-dir=.", ROOT)
        (package,) = folder.glob("*.whl")
    call(uv, "venv", "--seed", "--python", sys.executable, "venv")
    call(uv, "pip", "install", "--python=venv", package)
    shutil.copytree(ROOT / "tests/stored/1/classifier_export", folder / "classifier")
    (folder / "pickled").mkdir()
    shutil.copy(ROOT / "tests/fixtures/tf2_bert/bert_config.json", folder / "pickled/config.json")
    (folder / "pickled/pytorch_model.bin").touch()
    (folder / "table.xlsx").write_bytes(b"PK\x03\x04")
    call("t5x-lite", "train", "--config=demo", "--config.train.steps=20", "--config.data.eval=")
    call.folder = folder
    yield call
    shutil.rmtree(folder / "venv")


@pytest.mark.slow
def test_the_demo_trains_outside_the_checkout_with_no_extra(installed):
    run = installed.folder / RUN
    assert json.loads((run / "results.json").read_text())["test"]["examples"] == 200
    assert json.loads((run / "config.json").read_text())["git_commit"] is None  # Not this checkout.
    assert not {"torch", "tensorflow"} & set(installed("pip", "list").stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("extra", NEEDS)
def test_a_missing_extra_is_named_with_its_install_command(installed, extra):
    if extra == "gcs":  # Some versions of our dependencies bring it along.
        installed("pip", "uninstall", "--yes", "gcsfs")
    message = installed("t5x-lite", *NEEDS[extra].split(), status=2).stderr
    assert f'pip install "t5x-lite[{extra}]"' in message
    assert not (installed.folder / "out").exists()


@pytest.mark.slow
def test_the_named_command_installs_the_extra(installed):
    serve = "t5x-lite", "serve", "./absent", "--port=0"
    message = installed(*serve, status=2).stderr
    try:
        installed(*shlex.split(message[message.index("pip install") :]))
        assert "No such work" in installed(*serve, status=2).stderr
    finally:
        installed("pip", "uninstall", "--yes", *EXTRAS["serve"])
