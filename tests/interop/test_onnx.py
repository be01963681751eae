"""ONNX exports: the graph against transformers, and the folder as a MODEL against its original."""

import json
import shutil

import numpy as np
import pytest
import toy_tasks
from serving import client
from support import compilations, tiny

import t5x_lite
from t5x_lite.cli.main import main
from t5x_lite.errors import UserError

runtime = pytest.importorskip("onnxruntime")
pytest.importorskip("jax2onnx")

TASKS = ["classification", *toy_tasks.RECIPES]


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("bert", "classification"),
        ("roberta", "question_answering"),
        ("distilbert", "tagging"),
        ("modernbert", "classification"),
    ],
)
def test_the_graph_alone_gives_the_logits_of_transformers(kind, task, tmp_path):
    import peers

    theirs = peers.make(tmp_path / "hf", kind, task)
    t5x_lite.export(tmp_path / "hf", tmp_path / "onnx", "onnx")
    session = runtime.InferenceSession(tmp_path / "onnx/model.onnx")
    examples = peers.encode(peers.tokenizer(kind), task)
    wanted = peers.their_outputs(theirs, examples)
    for rows, length in [(1, len(examples[0]["input_ids"])), (2, 47)]:
        feeds = {x.name: np.zeros((rows, length), np.int32) for x in session.get_inputs()}
        for row, example in enumerate(examples[:rows]):
            for name, ids in example.items():
                feeds[name][row, : len(ids)] = ids
        for ours, right in zip(session.run(["logits"], feeds)[0], wanted, strict=False):
            np.testing.assert_allclose(ours[: len(right)], right, atol=1e-4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """`exported(task)` is a folder with a `run` and its `onnx` export."""
    root = tmp_path_factory.mktemp("onnx")

    def make(task):
        if not (folder := root / task).exists():
            folder.mkdir()
            config = tiny(task) if task == "classification" else toy_tasks.config(task, folder)
            t5x_lite.train(config, folder / "run")
            t5x_lite.export(folder / "run", folder / "onnx", "onnx")
        return folder

    return make


def instances(task):
    """Some are longer than a row, and there are more than a batch holds."""
    if task == "question_answering":
        return [{k: x[k] for k in ("question", "context")} for x in toy_tasks.records(task, 40, 2)]
    return [" ".join(x["tokens"]) for x in toy_tasks.records("tagging", 40, 2)]


def assert_same(ours, theirs, tolerance=1e-4):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = ([x[key] for key in theirs] for x in (ours, theirs))
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert ours == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize("task", TASKS)
def test_an_export_predicts_and_scores_as_its_run_does(task, exported, monkeypatch):
    monkeypatch.chdir(folder := exported(task))
    with compilations() as compiled:
        model = t5x_lite.load(folder / "onnx")
        found = model.predict(instances(task))
        assert model.predict([]) == []
    assert not compiled
    assert_same(found, t5x_lite.load(folder / "run").predict(instances(task)))
    assert_same(t5x_lite.evaluate(folder / "onnx"), t5x_lite.evaluate(folder / "run"), 1e-3)


@pytest.mark.parametrize("pooling", ["cls", "max"])
def test_every_pooling_is_exported(pooling, exported, tmp_path):
    run, changes = exported("embedding") / "run", {"embedding.pooling": pooling}
    t5x_lite.export(run, tmp_path, "onnx", overrides=changes)
    models = t5x_lite.load(tmp_path), t5x_lite.load(run, overrides=changes)
    np.testing.assert_allclose(*(x.embed(instances("embedding")) for x in models), atol=1e-4)


def test_a_request_of_ids_keeps_its_mask(exported):
    masks = [1, 1, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0]
    ids = {"input_word_ids": [2, 9, 7, 3], "input_type_ids": [0, 0, 1, 1]}
    asked, folder = [ids | {"input_mask": x} for x in masks], exported("classification")
    assert_same(*(t5x_lite.load(folder / name).predict(asked) for name in ("onnx", "run")))


def test_int8_holds_the_layers_as_integers_and_gives_nearly_the_same(exported, tmp_path):
    run, out = exported("embedding") / "run", tmp_path / "int8"
    assert main(["export", str(run), str(out), "--format=onnx", "--quantize=int8"]) == 0
    graph = pytest.importorskip("onnx").load(out / "model.onnx").graph
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 6  # Those of one layer.
    (tmp_path / "in.txt").write_text("\n".join(texts := instances("embedding")))
    flags = f"--input={tmp_path / 'in.txt'}", f"--output={tmp_path / 'out.npy'}"
    assert main(["predict", str(out), *flags]) == 0
    cosines = (np.load(tmp_path / "out.npy") * t5x_lite.load(run).embed(texts)).sum(-1)
    assert cosines.min() > 0.99


def test_a_server_answers_from_an_export(exported):
    folder, asked = exported("tagging"), instances("tagging")[:3]
    with client.serving(t5x_lite.load(folder / "onnx")) as server:
        answers = client.predict(server.url, asked)
    assert_same(answers, t5x_lite.load(folder / "run").predict(asked))


def test_what_a_graph_cannot_do_is_refused_by_name(exported, trained, tmp_path):
    export = exported("embedding") / "onnx"
    for key, value in {"embedding.pooling": "cls", "model.dtype": "bfloat16"}.items():
        with pytest.raises(UserError, match=f"{key}={value}"):
            t5x_lite.load(export, overrides={key: value})
    with pytest.raises(UserError, match="task=embedding"):
        t5x_lite.load(exported("tagging") / "onnx", overrides={"task": "embedding"})
    with pytest.raises(UserError, match="cannot be traced"):
        t5x_lite.load(export).trace("Anna")
    with pytest.raises(UserError, match="cannot give its weights back"):
        t5x_lite.export(export, tmp_path / "again")
    with pytest.raises(UserError, match="init_from"):
        t5x_lite.train(tiny("classification", init_from=str(export)), tmp_path / "run")
    with pytest.raises(UserError, match="--format=ctranslate2"):
        t5x_lite.export(trained("translation"), tmp_path / "translator", "onnx")


def test_a_damaged_export_is_refused(exported, tmp_path):
    copy = shutil.copytree(exported("embedding") / "onnx", tmp_path / "copy")
    content = bytearray((copy / "model.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    (copy / "model.onnx").write_bytes(content)
    with pytest.raises(UserError, match=r"model\.onnx is damaged"):
        t5x_lite.load(copy)
    (copy / "model.onnx").unlink()
    with pytest.raises(UserError, match=r"model\.onnx is missing"):
        t5x_lite.load(copy)


def test_a_graph_that_was_converted_wrongly_is_not_written(exported, tmp_path, monkeypatch):
    from t5x_lite.interop.onnx import graph

    convert = graph._convert
    monkeypatch.setattr(graph, "_convert", lambda f, name: convert(lambda *x: -f(*x), name))
    with pytest.raises(UserError, match="differs from the model"):
        t5x_lite.export(exported("embedding") / "run", tmp_path / "out", "onnx")
    assert not (tmp_path / "out").exists()


def test_an_export_of_a_published_model_reads_and_abstains_as_that_does(tmp_path):
    import peers

    peers.make(folder := tmp_path / "tiny-squad2", "bert", "question_answering")
    short = {"data.max_length": 48, "qa.overlap": 8, "qa.max_question_length": 16}
    original = t5x_lite.load(folder, overrides=short)
    asked = [{"question": "the [SEP] king", "context": text} for text in peers.TEXTS[:20]]
    for format in ("onnx", "native"):
        t5x_lite.export(folder, tmp_path / format, format, overrides=short)
        assert t5x_lite.load(tmp_path / format).task.threshold == original.task.threshold == 0
    assert_same(t5x_lite.load(tmp_path / "onnx").predict(asked), original.predict(asked))


def test_a_family_that_the_files_name_is_refused_without_being_imported(exported, tmp_path):
    t5x_lite.export(exported("embedding") / "run", folder := tmp_path / "native")
    record = json.loads((folder / "config.json").read_text())
    del record["checksum"]
    record["shape"]["architecture"] = record["config"]["model"]["architecture"] = "absent:Family"
    (folder / "config.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="built-in families, and not for absent:Family"):
        t5x_lite.export(folder, tmp_path / "out", "onnx")
