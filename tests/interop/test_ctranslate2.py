"""A CTranslate2 export against the model that it came from, on tiny random weights."""

import dataclasses
import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support import ROOT, randomised, tiny

import t5x_lite
from t5x_lite import UserError
from t5x_lite import config as configs
from t5x_lite.api.evaluate import _open
from t5x_lite.artifact import VOCAB_TABLES
from t5x_lite.cli.main import main
from t5x_lite.decoding.logits_processors import LogitsProcessors
from t5x_lite.inference.decode_options import DecodeOptions
from t5x_lite.io import files
from t5x_lite.io.sources import synthetic
from t5x_lite.models.family import new_shape
from t5x_lite.runs import loading
from t5x_lite.runs.storage import native
from t5x_lite.tasks.translation import Translation

ctranslate2 = pytest.importorskip("ctranslate2")
RUN = ROOT / "tests/stored/1/translation_run"
TEXTS = [record["en"] for _, record in synthetic.read("synthetic:dev")]
LINES = [" ".join(text.split()[: 1 + at]) for at, text in enumerate(TEXTS[:7])] + [""]
LINES += [" ".join(TEXTS[:9])]  # Beyond the exact buckets of relative positions, and truncated.
SIZES = {"hidden_size": 16, "mlp_size": 24, "heads": 2, "head_size": 8, "decoder_layers": 1}
MODELS = {
    "transformer": ("transformer", {"decoder_layers": 2}),
    "mt5": (
        "t5",
        {"gated": True, "tied_logits": False, "activation": "gelu_tanh", "heads": 3}
        | {"extras": {"model_type": "mt5"}},
    ),
    "bart": ("bart", {"start_token": 1, "max_positions": 64}),
    "marian": ("marian", {"start_token": 7}),
    "rotary": (
        "transformer",
        {"positions": "rotary", "rotary_base": 50.0, "gated": True, "activation": "silu"},
    ),
    "t5": ("t5", {"layers": 2, "decoder_layers": 2}),
    "pegasus": (
        "transformer",
        {"positions": "learned", "attention_bias": True, "norm_epsilon": 0.1, "start_token": 5},
    ),
    "post-norm": ("transformer", {"norm_first": False, "norm_bias": False, "tied_logits": False}),
    "one head": ("transformer", {"positions": "rotary", "heads": 1, "rms_norm": True}),
    "relative": (
        "transformer",
        {"positions": "relative", "relative_buckets": 8, "relative_distance": 20},
    ),
    "t5 on sinusoids": ("t5", {"positions": "sinusoidal", "norm_epsilon": 0.1}),
    "pre-norm bart": ("bart", {"norm_first": True, "extras": {"scale_tokens": True}}),
}


def some_slow(cases, quick):
    marks = [()] * quick + [pytest.mark.slow] * len(cases)
    return [pytest.param(x, marks=mark, id=str(x)) for x, mark in zip(cases, marks, strict=False)]


def write_model(folder, architecture, **chosen):
    model = loading.read(RUN)
    model.config = tiny(
        decode__max_source_length=48,
        decode__extra_length=6,
        decode__beam_size=3,
        data__source_prefix="the ",
        data__overlong="cut",
        eval__batch_size=8,
    )
    spare = 3  # As in published tables.
    chosen = SIZES | {"layers": 1, "vocab_size": model.vocab.size + spare} | chosen
    model.shape = new_shape(architecture, **chosen)
    shapes = Translation(model.config, model, "cpu").parameter_shapes
    arrays = flatten_dict(randomised(shapes), sep="/")
    arrays |= {name: x + 1 for name, x in arrays.items() if name.endswith("scale")}
    for name in arrays.keys() & VOCAB_TABLES:
        arrays[name] = arrays[name][: model.shape.vocab_size]
        arrays[name][model.vocab.eos_id] *= 2.5  # So that some outputs end.
    native.write(files.path(folder), model, loading.Weights(arrays))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """`folders(name)` is a model of `MODELS`, and its export in float32."""

    @functools.cache
    def make(name):
        home, (architecture, chosen) = tmp_path_factory.mktemp("ct2"), MODELS[name]
        t5x_lite.export(
            write_model(home / "own", architecture, **chosen), home / "out", "ctranslate2"
        )
        return home / "own", home / "out"

    return make


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    out = tmp_path_factory.mktemp("ct2") / "int8"
    assert main(["export", str(RUN), str(out), "--format=ctranslate2", "--quantize=int8"]) == 0
    return out


def outputs(folder, n_best, **decode):
    model = t5x_lite.load(folder)
    found = model.translate(LINES, n_best=n_best, **decode)
    return [[x.text for x in line] for line in found], [[x.score for x in line] for line in found]


def assert_same(folders, n_best=1, scores=True, **decode):
    ours, theirs = (outputs(folder, n_best, **decode) for folder in folders)
    assert theirs[0] == ours[0]
    if scores:
        np.testing.assert_allclose(theirs[1], ours[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", some_slow(MODELS, 5))
def test_greedy_outputs_and_scores_are_the_models_own(folders, name):
    assert_same(folders(name), beam_size=1)


RULES = {"first_token": 9, "last_token": 1, "min_length": 3, "no_repeat_ngram": 2}
SEARCHES = [
    {},
    RULES | {"banned": "0,11,12 13", "length_penalty": 2.0, "max_length": 9},
    {"alpha": 0.0},
    {"length_penalty": -0.5, "start_token": 20},
    {"no_repeat_ngram": 1, "start_token": 20},
]


@pytest.mark.parametrize("decode", some_slow(SEARCHES, 2))
def test_its_beam_is_ours_with_early_stopping(folders, decode):
    assert_same(folders("marian"), 2, stopping="early", renormalize=True, **decode)


@pytest.mark.slow
@pytest.mark.parametrize("decode", [RULES, {"repetition_penalty": 1.7, "banned": "7"}])
def test_greedy_outputs_follow_the_rules(folders, decode):
    assert_same(folders("marian"), scores=False, beam_size=1, **decode)


def test_samples_follow_the_seed_and_have_the_models_own_scores(folders):
    _, out = folders("marian")
    model = t5x_lite.load(out)
    draw = functools.partial(model.translate, LINES[:1] * 40, n_best=2, max_length=1, alpha=0.0)
    samples = draw(temperature=3.0, top_k=3)
    assert samples == draw(temperature=3.0, top_k=3) != draw(temperature=3.0, top_k=3, seed=1)
    likeliest = dict(model.translate(LINES[:1], n_best=3, max_length=1, alpha=0.0)[0])
    assert dict(x for line in samples for x in line) == pytest.approx(likeliest, abs=1e-4)
    for narrow in ({"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-3}):
        (best,) = {x.text for line in draw(temperature=3.0, **narrow) for x in line}
        assert best == next(iter(likeliest))


@pytest.mark.parametrize(
    ("key", "decode"),
    [
        ("stopping", {"stopping": "exact"}),
        ("renormalize", {"renormalize": False, "min_length": 2}),
        ("vary_repeats", {"vary_repeats": False, "temperature": 1.0}),
        ("repetition_penalty", {"repetition_penalty": 1.2}),
        ("banned", {"banned": "0 9"}),
        ("banned_first", {"banned_first": "9"}),
        ("no_source_ngram", {"no_source_ngram": 2}),
        ("max_source_length", {"max_source_length": 2000}),
    ],
)
def test_a_search_that_it_cannot_follow_is_refused_by_name(int8, key, decode):
    with pytest.raises(UserError, match=rf"decode\.{key}\b"):
        t5x_lite.load(int8).translate([], **decode)


def test_a_new_setting_of_the_search_needs_a_decision_in_the_export():
    names = [
        field.name
        for kind in (DecodeOptions, LogitsProcessors)
        for field in dataclasses.fields(kind)
    ]
    source = (ROOT / "t5x_lite/interop/ctranslate2/generator.py").read_text()
    in_limit = {"extra_length", "max_length", "max_positions", "continues_source"}
    assert [x for x in set(names) - in_limit if f".{x}" not in source] == []


def test_what_it_cannot_run_is_refused_before_anything_is_written(folders, tmp_path):
    out, (own, _) = tmp_path / "out", folders("transformer")
    normed = write_model(tmp_path / "normed", "transformer", qk_norm=True)
    for model, options, message in [
        (normed, {}, "model.qk_norm=True"),
        (ROOT / "tests/stored/1/classifier_export", {}, "model's is bert"),
        (own, {"overrides": {"decode.banned_first": "9"}}, "decode.banned_first"),
        (own, {"overrides": {"decode.stopping": "exact"}}, "add --config.decode.stopping=early$"),
        (
            own,
            {"overrides": {"decode.stopping": "heuristic", "decode.banned": "9"}},
            "add --config.decode.stopping=early --config.decode.renormalize=true$",
        ),
        (own, {"overrides": {"decode.temperature": 1.0}}, "--config.decode.vary_repeats=true"),
        (own, {"quantize": "int4"}, "No quantisation 'int4'"),
        (own, {"quantize": "int8", "format": "hf"}, "--format=ctranslate2"),
    ]:
        with pytest.raises(UserError, match=message):
            t5x_lite.export(model, out, **{"format": "ctranslate2"} | options)
    assert not out.exists()


def test_what_needs_the_weights_is_refused(int8, tmp_path):
    model = t5x_lite.load(int8)
    for work in [
        lambda: model.score(["a"], ["b"]),
        lambda: model.trace("a"),
        lambda: t5x_lite.load(int8, ensemble=[RUN]),
        lambda: t5x_lite.load(RUN, ensemble=[int8]),
        lambda: t5x_lite.evaluate(int8, ensemble=[RUN]),
        lambda: t5x_lite.load(int8, overrides={"model.dtype": "bfloat16"}),
        lambda: t5x_lite.evaluate(int8, overrides={"hosts.platform": "gpu"}),
        lambda: t5x_lite.export(int8, tmp_path / "again"),
        lambda: t5x_lite.train(tiny(init_from=str(int8)), tmp_path / "run"),
    ]:
        with pytest.raises(UserError, match="is an export for CTranslate2"):
            work()


def test_the_commands_take_it_as_a_model(int8, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_new = "--config.decode.trained_on=sentences"  # An old run is otherwise scored as it began.
    assert main(["eval", f"--workdir={int8}", "--json", as_new]) == 0
    scores = json.loads(capsys.readouterr().out)["dev"]
    then = json.loads((RUN / "results.json").read_text())["dev"]
    assert scores["examples"] == then["examples"] and "loss" not in scores
    (tmp_path / "in.en").write_text("\n".join(TEXTS[: scores["examples"]]))
    assert main(["translate", str(int8), "--input=in.en"]) == 0
    translations = capsys.readouterr().out
    assert translations == next(tmp_path.glob("runs/*/outputs/ctranslate2/dev*")).read_text()
    assert t5x_lite.load(int8).predict(TEXTS[:2]) == translations.splitlines()[:2]
    recipe = configs.load("demo", {"eval.max_examples": 2})
    assert t5x_lite.evaluate(int8, config=recipe)["dev"]["examples"] == 2


def test_a_recipe_searches_alike_in_a_model_and_in_its_export(folders):
    for folder in folders("transformer"):  # Whose own beam is 3.
        recipe = configs.load("t5_translate")
        assert _open(folder, None, recipe, (), False).config.decode.beam_size == 4


def test_samples_need_the_folder_only_once(int8, tmp_path):
    model = t5x_lite.load(shutil.copytree(int8, tmp_path / "copy"))
    first = model.translate(TEXTS[:2], temperature=1.0)
    shutil.rmtree(tmp_path / "copy")
    assert model.translate(TEXTS[:2], temperature=1.0) == first


def test_int8_is_smaller_and_scores_nearly_alike(folders, tmp_path):
    own, exact = folders("transformer")
    t5x_lite.export(own, tmp_path, "ctranslate2", quantize="int8")
    sizes = [(x / "ctranslate2/model.bin").stat().st_size for x in (tmp_path, exact)]
    assert sizes[0] < sizes[1]
    rough, fine = (np.array(outputs(x, 1, max_length=1)[1]) for x in (tmp_path, exact))
    assert 0 < abs(rough - fine).max() < 0.2


def test_ctranslate2_alone_opens_its_folder(folders):
    model = t5x_lite.load(out := folders("transformer")[1])
    vocab, alone = model.vocab, ctranslate2.Translator(str(out / "ctranslate2"))
    pieces = [vocab.piece(token) for token in [*vocab.encode("the dog"), vocab.eos_id]]
    (result,) = alone.translate_batch([pieces], beam_size=1, max_decoding_length=4)
    (ours,) = model.translate(["dog"], beam_size=1, max_length=4, min_length=1)
    assert "".join(result.hypotheses[0]).replace("▁", " ").strip() == ours


@pytest.mark.parametrize("name", ["model.bin", "config.json", "shared_vocabulary.json"])
def test_a_damaged_or_missing_file_is_named(int8, tmp_path, name):
    file = shutil.copytree(int8, tmp_path / "copy") / "ctranslate2" / name
    whole = file.read_bytes()
    for content in (whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], b""):
        file.write_bytes(content)
        with pytest.raises(UserError, match=f"{name} is damaged"):
            t5x_lite.load(tmp_path / "copy")
    file.unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        t5x_lite.load(tmp_path / "copy")
    with pytest.raises(UserError, match="Name the whole folder"):
        t5x_lite.load(int8 / "ctranslate2")


def test_without_the_library_the_extra_is_named(int8, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    for work in (
        lambda: t5x_lite.load(int8),
        lambda: t5x_lite.export(RUN, tmp_path, "ctranslate2"),
    ):
        with pytest.raises(UserError, match=r"pip install .*\[ctranslate2\]"):
            work()


@pytest.mark.slow
def test_it_needs_neither_pytorch_nor_a_device(tmp_path):
    program = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import t5x_lite
from t5x_lite.runtime import devices
t5x_lite.export({str(RUN)!r}, {str(tmp_path)!r}, "ctranslate2", quantize="int8")
with devices.opening("none"):
    assert len(t5x_lite.load({str(tmp_path)!r}).translate(["The dog sees a cat."])) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
