"""What would give a misleading result is refused, and a run that has begun still resumes."""

import shutil

import pytest
from support import ROOT, tiny

import t5x_lite
from t5x_lite.api.opening import open_model
from t5x_lite.errors import UserError
from t5x_lite.runs import preflight


def test_a_recipe_alone_scores_its_run_and_never_random_weights(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tiny("classification")
    with pytest.raises(UserError, match="only an untrained model"):
        t5x_lite.evaluate(config=config)
    run = shutil.copytree(trained("classification"), tmp_path / "runs" / config.name)
    assert t5x_lite.evaluate(config=config) == t5x_lite.evaluate(run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lora__rank": 2}, "no init_from"), ({"eval__checkpoint": "best"}, "no eval set")],
)
def test_a_setting_that_cannot_work_stops_only_a_new_run(changes, message):
    with pytest.raises(UserError, match=message):
        preflight.check(tiny(**changes), 4, saved=[], evaluates=False)
    preflight.check(tiny(**changes), 4, saved=[2], evaluates=False)


def test_a_trained_model_refuses_another_shape_but_takes_its_own():
    export = ROOT / "tests/stored/1/classifier_export"
    layers = open_model(export, None, (), False).shape.layers
    open_model(export, None, {"model.layers": layers}, False)
    for key, value in [("model.layers", layers + 1), ("lora.rank", 4)]:
        with pytest.raises(UserError, match=f"{key} cannot change a model"):
            open_model(export, None, {key: value}, False)
