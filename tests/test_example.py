import math

import pytest
from support import ROOT, tiny_settings

import t5x_lite

EXAMPLE = ROOT / "examples/language_model.py"


def test_a_task_from_outside_trains_and_is_imported_only_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    task = "examples.language_model:LanguageModel"
    settings = tiny_settings(task, train__steps=30, optimizer__learning_rate=0.03)
    results = t5x_lite.train(t5x_lite.get_config(EXAMPLE, settings), tmp_path)
    assert results["dev"]["loss"] < math.log(200) - 1
    with pytest.raises(t5x_lite.UserError, match="--trust-task"):
        t5x_lite.evaluate(tmp_path)
    assert t5x_lite.evaluate(tmp_path, trust_task=True) == results
    assert len(EXAMPLE.read_text().splitlines()) < 100
