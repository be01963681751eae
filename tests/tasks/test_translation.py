import io
import json
import sys

import numpy as np
import pytest
import sacrebleu
from support import ROOT, build, mesh, randomised, run, tiny

import t5x_lite
from t5x_lite.api.opening import open_model
from t5x_lite.cli.main import main
from t5x_lite.inference.runner import Runner
from t5x_lite.io.sources import synthetic
from t5x_lite.runs import scoring
from t5x_lite.runs.data import datasets
from t5x_lite.runs.data.datasets import sources_of
from t5x_lite.training import parameters

PAIRS = [record for _, record in synthetic.read("synthetic:dev")][:11]
LINES = [record["en"] for record in PAIRS]


@pytest.fixture(scope="module")
def erratic():
    """A model whose output changes with every detail of its input."""
    task, _ = build(tiny(decode__max_source_length=32))
    return task, randomised(parameters.abstract(task, mesh()), scale=1.0)


def translate(task, runner, params, sources, changes=()):
    translator = task.text_translator(t5x_lite.get_config(task.config, dict(changes)))
    return translator.translate_ids(runner, params, sources)


@pytest.mark.parametrize("changes", [{}, {"decode.temperature": 1.0}])
def test_a_sentences_output_does_not_depend_on_its_batch(erratic, changes):
    task, params = erratic
    runner = Runner(mesh(), 4)
    sources = task.encode_sources([*LINES[:5], " ".join(LINES[:3])])
    together = [best.text for (best,) in translate(task, runner, params, sources, changes)]
    assert together[:5] == [
        translate(task, runner, params, [x], changes)[0][0].text for x in sources[:5]
    ]
    assert len(set(together)) > 2


def test_a_large_batch_finished_in_groups_gives_the_same_outputs(erratic):
    task, params = erratic
    changes = {"decode.extra_length": 20}
    sources = task.encode_sources(LINES)
    large, small = (translate(task, Runner(mesh(), n), params, sources, changes) for n in (16, 4))
    assert [best.text for (best,) in large] == [best.text for (best,) in small]


@pytest.mark.parametrize(
    "changes", [{}, pytest.param({"decode.temperature": 1.0}, marks=pytest.mark.slow)]
)
def test_a_long_job_gives_the_outputs_of_a_short_one(erratic, changes):
    (task, params), changes = erratic, changes | {"decode.extra_length": 16}
    sources = np.random.default_rng(0).integers(4, 200, (512, 6)).tolist()
    plain, staged = Runner(mesh(), 19), Runner(mesh(), 16)
    assert staged.is_long_job(len(sources)) and not plain.is_long_job(len(sources))
    expected, found = (
        [best for (best,) in translate(task, runner, params, sources, changes)]
        for runner in (plain, staged)
    )
    assert len({x.text for x in expected}) > 20
    assert [x.text for x in found] == [x.text for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], rel=1e-3)


def test_unknown_tokens_show_in_their_places(erratic):
    task, _ = erratic
    (ids,), unknown = task.vocab.encode_batch(["Der Hund"]), [task.vocab.unk_id]
    tokens = [*unknown, *ids, *unknown, *unknown, *ids]

    class Fixed(Runner):
        def __call__(self, *args):
            return [[tokens]], [[len(tokens)]], [[0.0]]

    ((best,),) = translate(task, Fixed(mesh(), 1), None, [ids])
    assert best.text == "\ufffd Der Hund\ufffd\ufffd Der Hund"


def test_evaluation_counts_every_example_once_on_any_batch_and_mesh(erratic):
    task, params = erratic
    sets, _ = datasets.sets_to_score(task)
    alone, sharded = (
        scoring.score(task, runner, params, sets)["dev"]
        for runner in (Runner(mesh(), 4), Runner(mesh(2, 2, 2), 3))
    )
    assert alone.scores["examples"] == len(alone.outputs) == 11
    assert sharded.outputs == alone.outputs
    assert sharded.scores.pop("loss") == pytest.approx(alone.scores.pop("loss"), rel=1e-4)
    assert sharded.scores == alone.scores


def test_long_and_empty_test_lines_are_scored_on_their_raw_references(trained, tmp_path):
    sources = [LINES[0], "the dog " * 200, "", LINES[1]]
    references = [PAIRS[0]["de"], "der Hund " * 200 + "☃", "Nichts.", PAIRS[1]["de"]]
    (tmp_path / "odd.en").write_text("\n".join(sources) + "\n")
    (tmp_path / "odd.de").write_text("\n".join(references) + "\n")
    t5x_lite.export(trained("translation"), tmp_path / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        scores = t5x_lite.evaluate("model", overrides={"data.eval": "", "data.test": "odd"})["odd"]
    (file,) = tmp_path.glob("runs/*/outputs/*/odd.txt")
    hypotheses = file.read_text().split("\n")[:-1]
    assert (scores["examples"], scores["truncated"], len(hypotheses)) == (4, 0, 4)
    assert hypotheses[2] == ""
    pairs = t5x_lite.load(tmp_path / "model").score(sources, references)
    assert pairs[1].tokens > 400
    whole = -sum(x for x, _ in pairs) / sum(tokens for _, tokens in pairs)
    assert scores["loss"] == pytest.approx(whole, rel=1e-4)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(hypotheses, [references]).score)


def test_translate_gives_a_line_for_each_line_in_order(trained, monkeypatch, capsys):
    lines = [LINES[0], "", "The dog\u2028sees\ra cow.", "  ", "a cat " * 99, LINES[1]]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert main(["translate", str(trained("translation")), "--temperature=1"]) == 0
    outputs = capsys.readouterr().out.split("\n")[:-1]
    model = t5x_lite.load(trained("translation"))
    assert outputs == [model.translate([line], temperature=1)[0] for line in lines]
    assert [bool(output) for output in outputs] == [True, False, True, False, True, True]


def test_n_best_is_ranked_and_starts_with_the_best(trained):
    model = t5x_lite.load(trained("translation"))
    (ranked,) = model.translate(LINES[:1], n_best=2)
    assert ranked[0].text == model.predict(LINES[:1])[0]
    assert ranked[0] != ranked[1]
    with pytest.raises(t5x_lite.UserError, match="from 1 to the beam's width, 2"):
        model.translate(LINES, n_best=3)


def test_a_generous_maximum_length_gives_the_same_outputs_from_a_cache_that_grows(erratic):
    task, params = erratic
    sources = np.random.default_rng(0).integers(4, 200, (4, 9)).tolist()
    plain, grown = (
        translate(task, Runner(mesh(), 4), params, sources, changes)
        for changes in ({"decode.extra_length": 40}, {"decode.max_length": 50})
    )
    assert max(len(task.vocab.encode(best.text)) for (best,) in plain) > 24  # The first cache.
    assert [best.text for (best,) in grown] == [best.text for (best,) in plain]


def write_pairs(file, header, pairs):
    file.write_text("".join(f"{a}\t{b}\n" for a, b in [header, *pairs]))
    return file


def test_targets_have_their_own_length_and_unequal_pairs_are_dropped(tmp_path):
    pairs = [("a a a a", "b b"), ("a a", "b " * 8), ("a " * 40, "b"), ("a a a a a a a", "b b")]
    changes = {"data__max_target_length": 8, "data__max_length_ratio": 3, "data__eval": ""}
    file = write_pairs(tmp_path / "pairs.tsv", ("en", "de"), pairs)
    task, data = build(tiny(data__train=f"{file}#prefix=a a a a: ", **changes))
    assert +data.store.counts == {
        "dropped: longer than data.max_target_length": 1,
        "dropped: longer than data.max_length": 1,
        "dropped: lengths too unequal": 1,
    }
    batch = task.batch(data.store, data.plan())
    assert [batch[side]["tokens"].shape for side in task.packed] == [(1, 32), (1, 8)]
    assert [line.split(None, 4)[4] for line in task.show(batch)] == ["a a a a: a a a a", "b b"]


def test_a_set_is_scored_by_its_own_language_and_by_rouge_if_that_picks_the_best(erratic, tmp_path):
    scorers = pytest.importorskip("rouge_score.rouge_scorer")
    config = t5x_lite.get_config(erratic[0].config, {"train.best_metric": "rougeL"})
    task = type(erratic[0])(config, erratic[0].model, "cpu")

    def evaluate(language, references, outputs):
        file = write_pairs(
            tmp_path / "set.tsv", ("en", language), [("A dog.", x) for x in references]
        )
        ((source,),) = sources_of(type(task), config, f"{file}#to={language}")
        data = type(task)(config, task.model, "cpu").eval_set(source)
        task._hypotheses = lambda *_: outputs
        return task.evaluate(Runner(mesh(), 4), erratic[1], data)

    references, outputs = ["一只狗在海滩上跑。"], ["一只狗在草地上跑。"]
    expected = sacrebleu.corpus_bleu(outputs, [references], tokenize="zh").score
    assert evaluate("zh", references, outputs).scores["bleu"] == pytest.approx(expected) != 0
    references, outputs = LINES[:2], [LINES[2], LINES[1]]
    first = scorers.RougeScorer(["rougeL"]).score(references[0], outputs[0])["rougeL"].fmeasure
    found = evaluate("fr", references, outputs)
    assert found.scores[scoring.best_metric(task)] == pytest.approx(50 * (first + 1))
    assert found.rescore(np.array([0, 0]))["rougeL"] == pytest.approx(100 * first)


def test_to_fills_in_the_prefix_or_is_refused(trained, tmp_path, capsys):
    (tmp_path / "in.txt").write_text(LINES[0])
    translate = ["translate", str(trained("translation")), f"--input={tmp_path}/in.txt"]
    assert main([*translate, "--to=fr"]) == 2
    assert "--prefix" in capsys.readouterr().err
    printed = []
    tagged = "--config.data.source_prefix={target_lang} "
    for flags in (["--to=de", tagged], ["--prefix=de "], []):
        assert main([*translate, "--temperature=1", *flags]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != printed[2]
    assert main([*translate, "--to=fr", tagged]) == 2
    assert "into de, not fr" in capsys.readouterr().err


def test_a_wmt_file_is_translated_by_its_segments(trained, tmp_path, capsys):
    segments = "".join(f'<p>\n<seg id="{n}">{LINES[n]}</seg>\n</p>\n' for n in (1, 2))
    file = tmp_path / "test-src.en.sgm"
    file.write_text(f'<srcset srclang="en">\n<doc docid="a">\n{segments}</doc>\n</srcset>\n')
    run = trained("translation")
    assert main(["translate", str(run), f"--input={file}", "--temperature=1"]) == 0
    expected = t5x_lite.load(run).translate(LINES[1:3], temperature=1)
    assert capsys.readouterr().out.split("\n")[:-1] == expected


def test_overrides_change_a_stored_models_vocabulary_or_are_refused():
    stored = ROOT / "tests/stored/1/classifier_export"
    lower, cased = (
        open_model(stored, None, changes, False).vocab
        for changes in ({"vocab.lowercase": True}, {})
    )
    assert lower.encode("The") == lower.encode("the") == cased.encode("the") != cased.encode("The")
    with pytest.raises(t5x_lite.UserError, match=r"vocab\.add_words"):
        open_model(stored, None, {"vocab.add_words": "zebra"}, False)


def test_a_supplied_vocabulary_larger_than_the_model_is_refused(trained, tmp_path):
    (tmp_path / "big.model").write_bytes(build(tiny(vocab__size=300))[0].vocab.serialize())
    with pytest.raises(t5x_lite.UserError, match="token ids outside the 200"):
        build(tiny(init_from=trained("translation"), vocab__path=tmp_path / "big.model"))


@pytest.mark.slow
def test_the_demo_learns_the_grammar_without_library_noise(tmp_path):
    done = run("train", "--config=demo", "--json", cwd=tmp_path, env={"XLA_FLAGS": ""})
    assert json.loads(done.stdout)["test"]["bleu"] >= 90
    ours = (
        "Training",
        "Tokenising",
        "data.",
        "The run is",
        "The best checkpoint",
        "Compiled",
        "step",
        "Wrote",
        "source",
        "output",
        "ref",
    )
    assert [line for line in done.stderr.splitlines() if line and not line.startswith(ours)] == []
