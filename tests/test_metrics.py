import csv
import io
import json
import sys

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics

from t5x_lite.cli.main import main
from t5x_lite.metrics import LABEL_METRICS


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("seed", range(5))
def test_label_metrics_equal_scikit_learns(seed, classes):
    rng = np.random.default_rng(seed)
    true = rng.integers(classes, size=50)
    predicted = np.where(rng.random(50) < seed / 5, true, rng.integers(classes, size=50))
    expected = {
        "accuracy": sklearn.metrics.accuracy_score(true, predicted),
        "f1": sklearn.metrics.f1_score(true, predicted, average=None)[1],
        "matthews": sklearn.metrics.matthews_corrcoef(true, predicted),
    }
    for name, value in expected.items():  # The store keeps labels as float32.
        assert LABEL_METRICS[name](predicted, true.astype("f4")) == pytest.approx(100 * value)


@pytest.mark.parametrize("slope", [-1, 0, 2])
def test_correlations_equal_scipys_with_ties(slope):
    rng = np.random.default_rng(0)
    true = rng.integers(6, size=80) / 2
    predicted = (slope * true + rng.normal(size=80)).round(1)
    for name, reference in [("pearson", scipy.stats.pearsonr), ("spearman", scipy.stats.spearmanr)]:
        expected = 100 * reference(predicted, true).statistic
        assert LABEL_METRICS[name](predicted, true) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["f1", "matthews", "pearson", "spearman"])
@pytest.mark.parametrize("true", [[0], [0, 0, 0], [0, 1, 1]])
def test_a_constant_prediction_scores_zero(name, true):
    assert LABEL_METRICS[name](np.zeros(len(true)), np.array(true)) == 0


def bleu(capsys, *args):
    assert main(["bleu", *map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("system", "references"),
    [
        ("Online-B", "all"),
        pytest.param("OpenNMT", "A", marks=pytest.mark.slow),
        pytest.param("OpenNMT", "B", marks=pytest.mark.slow),
        pytest.param("OpenNMT", "all", marks=pytest.mark.slow),
        pytest.param("Online-B", "A", marks=pytest.mark.slow),
        pytest.param("Online-B", "B", marks=pytest.mark.slow),
    ],
)
def test_bleu_reproduces_wmt22(shared_data, capsys, system, references):
    folder = shared_data / "wmt22"
    with open(folder / "published_scores.tsv") as table:
        rows = csv.DictReader(table, delimiter="\t")
        published = {row["metric"]: float(row["score"]) for row in rows if row["system"] == system}
    names = [folder / f"ref.{name}.de" for name in references.replace("all", "AB")]
    scores = bleu(capsys, folder / f"hyp.{system}.de", *names)
    for metric in ("bleu", "chrf"):
        assert scores[metric] == pytest.approx(published[f"{metric}-{references}"], abs=1e-6)
    assert f"nrefs:{len(names)}|case:mixed" in scores["signature"]


def test_bleu_reads_standard_input_and_follows_the_formula(tmp_path, capsys, monkeypatch):
    (tmp_path / "ref").write_bytes("a b c d e f\r\n".encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"A b c d e\n")))
    scores = bleu(capsys, "-", tmp_path / "ref")
    brevity = 100 * np.exp(1 - 6 / 5)
    assert scores["bleu_uncased"] == pytest.approx(brevity)
    assert scores["bleu"] == pytest.approx(brevity * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


@pytest.mark.parametrize(
    ("hypotheses", "reference", "causes"),
    [("a\nb\nc\n", "a\n", ["hyp has 3 lines", "ref has 1 lines"]), ("", "", ["hyp is empty"])],
)
def test_bleu_refuses_files_that_do_not_match(tmp_path, capsys, hypotheses, reference, causes):
    (tmp_path / "hyp").write_text(hypotheses)
    (tmp_path / "ref").write_text(reference)
    assert main(["bleu", str(tmp_path / "hyp"), str(tmp_path / "ref")]) == 2
    message = capsys.readouterr().err
    assert all(cause in message for cause in causes)
