import dataclasses
import json
import math

import numpy as np
import pytest
from support import build, mesh, randomised, tiny, tiny_flags

import t5x_lite
from t5x_lite.cli.main import main
from t5x_lite.inference.runner import Runner
from t5x_lite.io.sources import synthetic
from t5x_lite.runs import scoring, setup
from t5x_lite.runs.data import datasets
from t5x_lite.runs.storage import metric_log
from t5x_lite.tasks.classification import Classification
from t5x_lite.training import parameters

DEV = [record for _, record in synthetic.read("synthetic:dev")][:11]


def test_an_untrained_model_scores_near_the_log_of_its_vocabulary(tmp_path):
    config = tiny("masked_lm", eval__max_examples=0, optimizer__learning_rate=1e-9)
    scores = t5x_lite.train(config, tmp_path)["dev"]
    assert scores["loss"] == pytest.approx(math.log(build(config)[0].vocab.size), abs=0.05)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


@pytest.mark.slow
def test_a_file_of_one_word_lines_is_all_that_it_takes(trained, tmp_path):
    (tmp_path / "words.txt").write_text("Hund\nKatze\nKind\n" * 100)
    changes = {"data__train": tmp_path / "words.txt", "data__eval": ""}
    config = tiny("masked_lm", init_from=trained("masked_lm"), **changes)
    scores = t5x_lite.train(config, tmp_path / "run")["held_out"]
    assert scores["examples"] == 6
    assert math.isfinite(scores["loss"])
    # Ten examples a row have ten masks, and a row has eight slots.
    assert all(line["overflow"] > 0 for line in metric_log.read(tmp_path / "run") if "loss" in line)


@pytest.mark.parametrize("task_name", ["masked_lm", "classification"])
def test_scores_do_not_depend_on_batch_or_mesh(task_name):
    task, _ = build(tiny(task_name))
    params, (sets, _) = randomised(parameters.abstract(task, mesh())), datasets.sets_to_score(task)
    alone, sharded = (
        scoring.score(task, runner, params, sets)["dev"].scores
        for runner in (Runner(mesh(), 1), Runner(mesh(2, 2, 2), 32))
    )
    assert alone["examples"] == 11
    for table in ("per_label", "confusion_matrix"):
        assert sharded.pop(table, None) == alone.pop(table, None)
    assert sharded == pytest.approx(alone, rel=1e-4)


def test_evaluation_agrees_with_predictions(trained):
    answers = t5x_lite.load(trained("classification")).predict([{"text": x["text"]} for x in DEV])
    scores = json.loads((trained("classification") / "results.json").read_text())["dev"]
    pairs = list(zip(answers, (record["label"] for record in DEV), strict=True))
    assert scores["accuracy"] == pytest.approx(100 * np.mean([a["label"] == y for a, y in pairs]))
    loss = -np.mean([math.log(answer["probabilities"][label]) for answer, label in pairs])
    assert scores["loss"] == pytest.approx(loss, abs=1e-5)


def test_ids_give_the_logits_of_their_text_and_an_all_zero_mask_is_finite(trained):
    model = t5x_lite.load(trained("classification"))
    ids = [model.vocab.cls_id, *model.vocab.encode("Die Kuh hilft."), model.vocab.sep_id]
    zeros, padding = [0] * 16, [0] * (16 - len(ids))
    names = "input_word_ids", "input_mask", "input_type_ids"
    real = dict(zip(names, [ids + padding, [1] * len(ids) + padding, zeros], strict=True))
    logits, blank, answer = model.predict([real, dict.fromkeys(names, zeros), "Die Kuh hilft."])
    chances = np.exp(logits) / np.exp(logits).sum()
    assert chances == pytest.approx(list(answer["probabilities"].values()), abs=1e-6)
    assert np.isfinite(blank).all()


def test_regression_learns_and_an_unlabelled_set_gets_predictions_but_no_score(tmp_path):
    records = [record for _, record in synthetic.read("synthetic:test")]
    rows = "".join(f"{x['de']}\t{1.5 if 'wird' in x['de'] else -0.5}\n" for x in records)
    (tmp_path / "scores.tsv").write_text("text\tlabel\n" + rows)
    (tmp_path / "new.tsv").write_text(
        "text\nDie Kuh wird einem Kind helfen.\nDie Kuh hilft einem Kind.\n"
    )
    table = tmp_path / "scores.tsv"
    config = tiny(
        "classification",
        **{"data__train": table, "data__eval": table, "data__test": tmp_path / "new.tsv"},
        **{"data__regression": True, "train__steps": 60, "optimizer__learning_rate": 0.02},
    )
    results = t5x_lite.train(config, tmp_path / "run")
    assert results["scores.tsv"]["pearson"] > 90
    assert results["new.tsv"] == {"examples": 2, "unlabelled": 2}
    header, *lines = (tmp_path / "run/outputs/step-60/new.tsv").read_text().splitlines()
    assert header == "index\tprediction"
    assert [float(line.split("\t")[1]) for line in lines] == pytest.approx([1.5, -0.5], abs=0.5)


def test_other_labels_get_a_fresh_head(trained, logs):
    changes = {"init_from": trained("classification"), "data__labels": "yes,no,maybe"}
    config = tiny("classification", **changes)
    task = Classification(config, setup.describe(config), "cpu")
    parameters.create(task, mesh())
    assert "fresh: classifier/bias, classifier/kernel" in logs.text


def test_inspect_shows_masks_beside_their_answers(capsys):
    assert main(["inspect", *tiny_flags("masked_lm")]) == 0
    output = capsys.readouterr().out
    assert "examples kept" in output
    assert "{[MASK]|" in output


def test_predict_fills_each_mask(trained, tmp_path, capsys):
    (tmp_path / "request.json").write_text('{"instances": ["[MASK] Hund sieht [MASK] Kuh."]}')
    assert main(["predict", str(trained("masked_lm")), f"--input={tmp_path}/request.json"]) == 0
    (answer,) = json.loads(capsys.readouterr().out)["predictions"]
    assert [len(options) for options in answer["masks"]] == [5, 5]
    assert " Hund sieht" in answer["text"]
    with pytest.raises(t5x_lite.UserError, match=r"Instance 1: .* \[MASK\]s, not 0"):
        t5x_lite.load(trained("masked_lm")).predict(["[MASK]", "nothing to fill"])


def test_evaluation_masks_15_percent_whatever_training_does():
    shares, scored = [], []
    for changes in ({}, {"mlm__rate": 0.4}, {"mlm__max_predictions": 1}):
        task, data = build(tiny("masked_lm", **changes))
        rows = next(task.eval_rows(data.store, 64))
        scored.append(task.batch(data.store, rows))
        trained_on = task.batch(data.store, dataclasses.replace(rows, draws=1))
        shares.append(trained_on["masked_weights"].sum() / scored[0]["masked_weights"].sum())
        assert task.blank_batch(64)["masked_ids"].shape == trained_on["masked_ids"].shape
        np.testing.assert_equal(scored[-1], scored[0])
    assert shares[:2] == pytest.approx([1, 0.4 / 0.15], rel=0.2) and shares[2] < 0.5
