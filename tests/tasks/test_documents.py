"""Whole texts through the task, with a stand-in for the search."""

import copy
import io
import json
import sys

import numpy as np
import pytest
from support import ROOT, build, tiny

import t5x_lite
from t5x_lite import UserError
from t5x_lite.cli.main import main
from t5x_lite.decoding.decode_loop import Outputs
from t5x_lite.inference.generator import JaxGenerator
from t5x_lite.inference.translator import Translator
from t5x_lite.runs import setup
from t5x_lite.runs.data import datasets
from t5x_lite.runs.data.datasets import sources_of
from t5x_lite.text.documents import Truncated

SENTENCES = ["The dog sees a cat.", "A cow sees the dog."]
PARAGRAPH = "  " + "  ".join(SENTENCES * 3)


@pytest.fixture
def echo(monkeypatch):
    """Makes every model copy its source, and lists the sources as text."""
    read = []

    def outputs(self, runner, params, sources, search, lines):
        for at, ids in enumerate(sources):
            length = min(len(ids) - 1, search.max_output_length(len(ids)))
            yield at, Outputs(np.array([ids]), np.array([length]), np.zeros(1))

    def translate_ids(self, runner, params, sources, lines=(), real=Translator.translate_ids):
        read.extend(self._alphabet.vocab.decode(ids) for ids in sources if len(ids))
        return real(self, runner, params, sources, lines)

    monkeypatch.setattr(JaxGenerator, "__call__", outputs)
    monkeypatch.setattr(Translator, "translate_ids", translate_ids)
    return read


def test_a_run_records_that_it_translates_sentences_and_every_interface_splits(
    trained, echo, tmp_path, monkeypatch, capsys
):
    run = trained("translation")
    echo.clear()
    model = t5x_lite.load(run)
    assert model.config.decode.trained_on == "sentences"
    assert model.translate([PARAGRAPH]) == [PARAGRAPH] and echo == SENTENCES * 3
    assert model.predict([{"text": PARAGRAPH}]) == [PARAGRAPH]
    (tmp_path / "in.txt").write_text(f"{PARAGRAPH}\n\n\t<i>{SENTENCES[0]}</i> 😀\n")
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "in.txt").read_bytes()))
    )
    for source in ("-", tmp_path / "in.txt"):
        assert main(["translate", str(run), f"--input={source}"]) == 0
        assert capsys.readouterr().out == (tmp_path / "in.txt").read_text()
    (tmp_path / "a.tsv").write_text(f"en\tde\n{PARAGRAPH}\t{PARAGRAPH}\n")
    data = model.task.eval_set(
        sources_of(type(model.task), model.config, f"{tmp_path}/a.tsv")[0][0]
    )
    assert model.task._hypotheses(model.runner, model.params, data) == [PARAGRAPH.strip()]
    echo.clear()
    model.translate(["The dog. A cat."], sentences=False)
    assert echo == ["The dog. A cat."]


def test_a_summariser_refuses_a_long_source_or_marks_what_it_cuts(trained, echo, tmp_path):
    keys = {"decode.trained_on": "other"}
    whole, cutting = (
        t5x_lite.load(trained("translation"), overrides=keys | more)
        for more in ({}, {"data.overlong": "cut"})
    )
    for use in (whole.translate, whole.predict):
        with pytest.raises(UserError, match=r"decode\.max_source_length=\d+.*data\.overlong=cut"):
            use([SENTENCES[0], PARAGRAPH])
    short, long = cutting.predict([SENTENCES[0], PARAGRAPH])
    assert short == SENTENCES[0] and long["truncated"] and len(long["prediction"]) < 80
    (tmp_path / "in.txt").write_text(f"{SENTENCES[0]}\n{PARAGRAPH}\n")
    t5x_lite.predict(cutting, tmp_path / "in.txt", tmp_path / "out.jsonl")
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["truncated"] for row in rows] == [False, True]


def test_an_output_at_the_length_cap_is_marked(trained, echo, logs):
    outputs = t5x_lite.load(trained("translation")).translate(["A", SENTENCES[0]], max_length=4)
    assert [isinstance(output, Truncated) for output in outputs] == [False, True]
    assert "truncated, on line 2" in logs.text


@pytest.mark.parametrize("name", ["1/translation_run", "3/fast_run"])
def test_a_translator_of_an_older_release_splits_sentences_and_protects_spans(echo, name):
    model, text = t5x_lite.load(ROOT / "tests/stored" / name), "The dog. <i>A cat.</i> 😀"
    assert model.predict([text]) == [text] and echo == ["The dog.", "A cat."]
    with pytest.raises(t5x_lite.UserError, match="To have all of it read"):
        model.translate(["The dog. " * 200], trained_on="other")


def test_a_run_on_summaries_records_that_and_reads_its_longest_dev_source(tmp_path):
    for name, repeats in [("train", 3), ("dev", 30)]:
        rows = [f"{' '.join(SENTENCES * repeats)} {n}\tDer Hund {n}.\n" for n in range(9)]
        (tmp_path / f"{name}.tsv").write_text("en\tde\n" + "".join(rows))
    config = t5x_lite.get_config("demo", {f"data.{x}": "" for x in ("eval", "test")})
    config.data.train, config.data.eval = f"{tmp_path}/train.tsv", f"{tmp_path}/dev.tsv"
    config.data.max_length = 128
    task, _ = build(config)
    (dev,), _ = datasets.sets_to_score(task)
    found = task.settle(datasets.training_sources(type(task), task.config), [dev])
    longest = max(len(ids) for ids, *_ in dev.texts) + 1
    assert found == {"decode.trained_on": "other", "decode.max_source_length": longest}


def test_fine_tuning_adds_the_characters_that_its_data_needs(trained, tmp_path):
    targets = ['{"Farbe": "rot"}', "a < b", "Łódź"]
    rows = [json.dumps({"source": "The dog", "target": target}) + "\n" for target in targets]
    (tmp_path / "train.jsonl").write_text("".join(rows))
    keys = {"init_from": str(trained("translation")), "data__train": f"{tmp_path}/train.jsonl"}
    grown = setup.describe(tiny(**keys))
    assert [grown.vocab.decode(grown.vocab.encode(target)) for target in targets] == targets
    assert len(grown.read_weights().arrays["tokens/embedding"]) == grown.vocab.size > 200
    for other in ({"vocab__add_characters": False}, {"lora__rank": 2}):
        assert setup.describe(tiny(**keys, **other)).vocab.size == 200


def test_members_of_an_ensemble_translate_between_the_same_languages(trained):
    from t5x_lite.api.opening import _check_member

    first = t5x_lite.load(trained("translation")).task
    other = copy.copy(first)
    other.config = t5x_lite.get_config(first.config, {"data.target_lang": "fr"})
    with pytest.raises(UserError, match="target_lang=fr"):
        _check_member(first, other)
