"""What has been released keeps working. Add to this file and to `stored/`; weaken nothing."""

import json
import shutil

import numpy as np
import pins
import pytest
from support import ROOT

import t5x_lite
from t5x_lite import config as configs
from t5x_lite.api.model import Model
from t5x_lite.cli.main import main
from t5x_lite.config.keys import KEYS
from t5x_lite.extend import Task
from t5x_lite.io.sources import synthetic
from t5x_lite.runs import workdir
from t5x_lite.runs.storage import metric_log
from t5x_lite.runs.storage.native import FORMAT_VERSION

STORED = ROOT / "tests/stored"
RELEASED = json.loads((STORED / "names.json").read_text())


def arguments(name):
    owner, _, attribute = name.rpartition(".")
    function = getattr(
        {"": t5x_lite, "Model": Model, "Task": Task, "config": configs}[owner], attribute
    )
    return pins.arguments(function)


def test_released_names_remain():
    assert set(RELEASED["keys"]) <= set(KEYS)
    assert set(RELEASED["recipes"]) <= set(configs.recipes())
    for command, released in RELEASED["commands"].items():
        assert set(released) <= set(pins.command_flags(command))
    for name, released in RELEASED["functions"].items():
        assert arguments(name)[: len(released)] == released


@pytest.mark.parametrize("file", sorted(STORED.glob("*/names.json")), ids=lambda x: x.parent.name)
def test_the_names_of_later_releases_remain(file):
    pinned, today = json.loads(file.read_text()), pins.names()
    gone = {kind: set(names) - set(today[kind]) for kind, names in pinned.items()}
    assert gone == {kind: set() for kind in pinned}


def test_a_newer_key_says_what_it_was_in_older_runs():
    assert [name for name in set(KEYS) - set(RELEASED["keys"]) if KEYS[name].before is ...] == []


@pytest.mark.parametrize("file", sorted(STORED.glob("*/python.txt")), ids=lambda x: x.parent.name)
def test_every_documented_python_name_remains_with_its_arguments(file):
    today = pins.signatures()
    for name, *released in map(str.split, file.read_text().splitlines()):
        assert today[name][: len(released)] == released, name


def spoil_losses_after(step, run):
    """So that only a run which takes these steps again has the right ones."""
    lines = [x | {"loss": -1.0} if x["step"] > step else x for x in metric_log.read(run)]
    (run / metric_log.FILENAME).write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    "name",
    [
        "1/t5",
        "1/masked_lm",
        "1/classification",
        "1/language_model",
        "2/modern",
        "3/fast",
        "4/decoder",
    ],
)
def test_the_command_that_began_a_run_resumes_it_with_the_same_losses(
    name, tmp_path, monkeypatch, logs
):
    """Each run has the log and results of step 6, but only the checkpoint of step 3."""
    monkeypatch.chdir(ROOT)
    run = shutil.copytree(STORED / f"{name}_run", tmp_path / "run")
    command = [*json.loads((run / "config.json").read_text())["command"][1:], f"--workdir={run}"]

    def numbers():
        (scores,) = json.loads((run / "results.json").read_text()).values()
        lines = [line for line in metric_log.read(run) if "loss" in line]
        losses = [line[key] for line in lines for key in ("loss", "grad_norm", "learning_rate")]
        return [*losses, scores["examples"], scores["loss"]]

    then = numbers()
    spoil_losses_after(3, run)
    assert main(command) == 0
    assert "Resuming from step 3 of 6" in logs.text
    assert numbers() == pytest.approx(then, rel=1e-4)
    assert json.loads((run / "config.json").read_text())["format_version"] == FORMAT_VERSION
    assert main(command) == 0  # Also once this release has rewritten the record.


def test_a_stored_run_scores_as_it_did_and_resumes_where_it_stopped(tmp_path, logs):
    run = shutil.copytree(STORED / "1/translation_run", tmp_path / "run")
    then, now = json.loads((run / "results.json").read_text())["dev"], t5x_lite.evaluate(run)["dev"]
    for metric in ("examples", "loss", "chrf"):
        assert now[metric] == pytest.approx(then[metric], rel=1e-4)
    assert len(t5x_lite.load(run, "best").translate(["The dog sees a cat."])) == 1

    # The log goes two steps past the checkpoint, as after a kill: they must come out the same.
    before = [line for line in metric_log.read(run) if "loss" in line]
    spoil_losses_after(20, run)
    assert main(["train", f"--workdir={run}", f"--config.train.steps={before[-1]['step']}"]) == 0
    after = [line for line in metric_log.read(run) if "loss" in line]
    assert "Resuming from step 20 of 22" in logs.text
    assert [x["loss"] for x in after] == pytest.approx([x["loss"] for x in before], rel=1e-4)


def test_a_stored_export_still_tells_the_tenses_apart():
    records = [record for _, record in synthetic.read("synthetic:dev")][:16]
    model = t5x_lite.load(STORED / "1/classifier_export")
    answers = model.predict([record["text"] for record in records])
    assert [answer["label"] for answer in answers] == [record["label"] for record in records]
    assert {"module", "params", "vocab"} <= set(vars(model))


def test_a_stored_export_of_format_2_scores_as_its_run_did():
    (then,) = json.loads((STORED / "2/modern_run/results.json").read_text()).values()
    model = t5x_lite.load(STORED / "2/modern_export")
    records = [record for _, record in synthetic.read("synthetic:dev")][: then["examples"]]
    answers = model.predict([record["text"] for record in records])
    chances = [x["probabilities"][y["label"]] for x, y in zip(answers, records, strict=True)]
    assert -np.log(chances).mean() == pytest.approx(then["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["3/fast", "4/decoder"])
def test_a_later_stored_export_scores_as_its_run_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    then = json.loads((STORED / f"{name}_run/results.json").read_text())["dev"]
    now = t5x_lite.evaluate(STORED / f"{name}_export")["dev"]
    assert now["loss"] == pytest.approx(then["loss"], rel=1e-4)


def test_a_stored_ctranslate2_export_translates_as_the_run_that_it_came_from():
    pytest.importorskip("ctranslate2")
    texts = [record["en"] for _, record in synthetic.read("synthetic:dev")][:8]
    run, export = (t5x_lite.load(STORED / x) for x in ("1/translation_run", "3/ctranslate2_export"))
    assert export.translate(texts, beam_size=1) == run.translate(texts, beam_size=1)


def test_a_newer_format_is_refused_by_name(tmp_path):
    folder = shutil.copytree(STORED / "1/classifier_export", tmp_path / "export")
    record = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(t5x_lite.UserError, match=r"export/config\.json has format version 99"):
        t5x_lite.load(folder)


@pytest.mark.parametrize(
    ("recipe", "former"),
    [
        ("multi30k_fast", {"train": {"steps": 2000}, "optimizer": {"learning_rate": 5e-3}}),
        ("wmt_big_muon", {"optimizer": {"learning_rate": 1e-3, "options": {}}}),
    ],
)
def test_a_run_of_a_recipe_that_has_since_changed_keeps_its_values(recipe, former):
    stored = configs.load(recipe).to_dict()
    del stored["train"]["bfloat16_products"]
    for group, values in former.items():
        stored[group] |= values
    resumed = workdir.as_begun(configs.load(recipe), {"config": stored}).to_dict()
    assert {x: {key: resumed[x][key] for key in former[x]} for x in former} == former
    asked = configs.load(recipe, {"optimizer.learning_rate": 0.5})
    assert workdir.as_begun(asked, {"config": stored}).optimizer.learning_rate == 0.5
