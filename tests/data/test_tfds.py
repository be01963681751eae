"""TFDS's own builders, from download to batch. Only the host and the checksums are replaced."""

import io
import os
import resource
import sys
import tarfile
import urllib.parse
import zipfile
from collections import Counter

import pytest
from support import tiny

from t5x_lite import config as configs
from t5x_lite.api.prepare import prepare
from t5x_lite.cli.main import main
from t5x_lite.data.schema import LabelEncoder, Schema
from t5x_lite.data.store import Store
from t5x_lite.errors import Transient, UserError
from t5x_lite.io import files
from t5x_lite.io.files import download
from t5x_lite.io.sources import sources, synthetic, tfds, tfds_patches
from t5x_lite.tasks.classification import labelled_text

RECORDS = [record for _, record in synthetic.read("synthetic:dev")]


class NoTensorFlow:
    @staticmethod
    def find_spec(name, *args):
        if name == "tensorflow":
            raise ModuleNotFoundError(name, name=name)


@pytest.fixture(autouse=True)
def publishers(server, tmp_path, monkeypatch, request):
    sys.meta_path.insert(0, NoTensorFlow)  # In place, since imports may add finders of their own.
    request.addfinalizer(lambda: sys.meta_path.remove(NoTensorFlow))
    from tensorflow_datasets.core.download import checksums, downloader

    real = downloader._open_url

    def open_url(url, **options):
        return real(server.url + urllib.parse.urlsplit(url).path, **options)

    monkeypatch.setattr(downloader, "_open_url", open_url)
    monkeypatch.setattr(checksums, "get_all_url_infos", dict)
    monkeypatch.setattr(checksums, "load_url_infos", lambda path: {})


def tar(members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        for name, text in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            archive.addfile(info, io.BytesIO(text.encode()))
    return out.getvalue()


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return out.getvalue()


def sides(prefix, records):
    return {f"{prefix}.{x}": "".join(record[x] + "\n" for record in records) for x in ("en", "de")}


def test_wmt14_from_download_to_batch_and_then_on_a_second_host(
    server, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(tfds_patches, "SPILL_BYTES", 1000)  # As the real split, it spills to disk.

    def sgm(language):
        segments = (f'<seg id="{n}">{x[language]}</seg>\n' for n, x in enumerate(RECORDS[70:74]))
        return f"<doc>\n{''.join(segments)}</doc>\n"

    dev = sides("dev/newstest2013", RECORDS[60:67])
    dev["dev/newstest2014-deen-src.de.sgm"] = sgm("de")
    dev["dev/newstest2014-deen-ref.en.sgm"] = sgm("en")
    archives = {
        "/wmt13/training-parallel-europarl-v7.tgz": sides(
            "training/europarl-v7.de-en", RECORDS[:20]
        ),
        "/wmt13/training-parallel-commoncrawl.tgz": sides("commoncrawl.de-en", RECORDS[20:40]),
        "/wmt14/training-parallel-nc-v9.tgz": sides(
            "training/news-commentary-v9.de-en", RECORDS[40:60]
        ),
        "/wmt19/translation-task/dev.tgz": dev,
    }
    server.files |= {path: tar(members) for path, members in archives.items()}
    changes = {"data.tfds_dir": tmp_path / "tfds [v2]", "train.batch_tokens": 256 * 8}
    changes["data.cache_dir"] = tmp_path / "shared"
    config = configs.load("wmt_big", changes)

    report, batch = prepare(config)
    sizes = [report[key] for key in ("examples kept", "validation: examples", "test: examples")]
    assert sizes == [60, 7, 4]
    texts = [line.split(maxsplit=4)[3:] for line in batch]
    assert {side for side, _ in texts[::2]} == {"inputs"}
    seen = {
        (source, target) for (_, source), (_, target) in zip(texts[::2], texts[1::2], strict=True)
    }
    assert seen == {(record["en"], record["de"]) for record in RECORDS[:60]}
    assert capsys.readouterr().out == ""

    server.asked.clear()
    monkeypatch.setenv("T5X_LITE_CACHE", str(tmp_path / "second"))
    monkeypatch.delattr(Store, "write")
    config.data.tfds_dir = str(tmp_path / "empty")
    assert prepare(config) == (report, batch)
    assert not server.asked and not (tmp_path / "empty").exists()


def glue_files(task):
    """A task's folder in the original layout, labels in turn; its test sets have none."""
    header, labels = {
        "MNLI": ("sentence1\tsentence2\tgold_label", ["neutral", "contradiction", "entailment"]),
        "RTE": ("sentence1\tsentence2\tlabel", ["not_entailment", "entailment"]),
        "WNLI": ("sentence1\tsentence2\tlabel", ["1", "0", "0"]),
        "QNLI": ("question\tsentence\tlabel", ["not_entailment", "entailment"]),
        "QQP": ("question1\tquestion2\tis_duplicate", ["1", "0", "0"]),
        "STS-B": ("sentence1\tsentence2\tscore", ["0.000", "3.800", "5.000"]),
        "SST-2": ("sentence\tnote\tlabel", ["1", "0", "0"]),
    }.get(task, ("", ["1", "0", "0"]))
    rows = [(f'"{x["en"]}', x["de"], labels[n % len(labels)]) for n, x in enumerate(RECORDS[:12])]
    train = [header, *map("\t".join, rows)]
    test = [line.rpartition("\t")[0] for line in train]
    if task == "CoLA":
        train = [f"gj04\t{label}\t\t{text}" for text, _, label in rows]
        test = ["index\tsentence", *(f"0\t{text}" for text, _, _ in rows)]
    ends = ["_matched", "_mismatched"] if task == "MNLI" else [""]
    tables = {"train": train} | {
        x + end: t for x, t in [("dev", train), ("test", test)] for end in ends
    }
    return {f"{task}/{name}.tsv": "\n".join(lines) + "\n" for name, lines in tables.items()}


def publish(server, tmp_path, task):
    members = glue_files(task)
    server.files[f"/glue/data/{task.replace('QNLI', 'QNLIv2')}.zip"] = zipped(members)
    for name, text in members.items():
        files.write(tmp_path / name, text)


def test_a_split_that_spills_keeps_its_order_within_1024_files(server, tmp_path, monkeypatch):
    members = glue_files("RTE")
    members["RTE/train.tsv"] += "".join(f"{n}\t{n}\tentailment\n" for n in range(3000))
    server.files["/glue/data/RTE.zip"] = zipped(members)

    def read(folder):
        return [record for _, record in tfds.read("tfds:glue/rte:train", str(tmp_path / folder))]

    in_memory = read("whole")
    monkeypatch.setattr(tfds_patches, "SPILL_BYTES", 1000)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Half of the usual limit is left to whatever else a process has open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 512, limits[1]))
    try:
        assert read("spilled") == in_memory and len(in_memory) == 3012
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not list(tmp_path.glob("spilled/glue/rte/*/bucket*"))


def test_a_download_rides_out_a_busy_or_silent_server_and_resumes(server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "READ_SECONDS", 1.0)
    publish(server, tmp_path, "RTE")
    server.troubles = [503, 429, 5.0, 503, 502, 503]
    server.cuts = [100]
    assert tfds.identity("tfds:glue/rte:train", str(tmp_path / "a"))[2] == 12
    assert not server.troubles and server.starts == [0, 100]

    monkeypatch.setattr(download, "RETRIES", 2)
    for status, kind in ((503, Transient), (403, UserError)):
        server.troubles = [status] * 3
        with pytest.raises(UserError, match=str(status)) as caught:
            tfds.identity("tfds:glue/rte:train", str(tmp_path / "b"))
        assert caught.type is kind


def examples(config, spec):
    """Texts, and label numbers as the model sees them."""
    ((source,),) = sources.parse(str(spec), tfds_dir=config.data.tfds_dir)
    schema = Schema.from_config(config)
    number = LabelEncoder(schema, labelled_text.find_labels(schema, (), None))
    rows = labelled_text.read(schema, source, Counter(), training=False)
    return sorted((x.text, x.text_pair, f"{number(x.where, x.label):.4f}") for x in rows)


@pytest.mark.parametrize("task", ["MNLI", "RTE", "WNLI", "QNLI", "QQP", "STS-B", "SST-2", "CoLA"])
def test_glue_reads_the_same_from_tfds_as_from_its_files(server, tmp_path, task):
    publish(server, tmp_path, task)
    config = configs.load(f"bert_glue:{task}", {"data.tfds_dir": tmp_path / "tfds"})
    test = "test_matched" if task == "MNLI" else "test"
    for split in ("train", test):
        from_tfds = examples(config, config.data.train.replace(":train", f":{split}"))
        assert from_tfds == examples(config, tmp_path / task / f"{split}.tsv")
        assert len(from_tfds) == 12
        assert {label == "nan" for *_, label in from_tfds} == {split == test}


def test_mnli_from_download_to_batch(server, tmp_path):
    publish(server, tmp_path, "MNLI")
    data = configs.load("bert_mnli").data
    sets = {"data__train": data.train, "data__eval": data.eval, "data__tfds_dir": tmp_path}
    config = tiny("classification", data__max_length=64, **sets)  # Two pairs need over 32 tokens.
    report, batch = prepare(config)
    assert report["labels"] == ["contradiction", "entailment", "neutral"]
    assert {"validation_matched: examples", "validation_mismatched: examples"} <= set(report)
    assert len(batch) == 32


def test_a_folder_prepared_as_tfrecord_is_read_offline_and_sliced(server, tmp_path, monkeypatch):
    from tensorflow_datasets.core import file_adapters

    from t5x_lite.io.formats.tfrecord import checksum

    def write_examples(cls, path, iterator):  # TFDS's own writer is TensorFlow's.
        with open(path, "wb") as out:
            for _, record in iterator:
                for part in (len(record).to_bytes(8, "little"), record):
                    out.write(part + checksum(part).to_bytes(4, "little"))

    publish(server, tmp_path, "RTE")
    monkeypatch.setattr(
        file_adapters.TfRecordFileAdapter, "write_examples", classmethod(write_examples)
    )
    builder = tfds._builder("glue/rte", str(tmp_path / "tfds"))
    prepare_as = builder.download_and_prepare
    monkeypatch.setattr(
        builder, "download_and_prepare", lambda **_: prepare_as(file_format="tfrecord")
    )
    tfds._prepare(builder)
    server.stop()
    tfds._builder.cache_clear()

    assert list(tmp_path.glob("tfds/glue/rte/*/glue-train.tfrecord-00000-of-00001"))
    config = configs.load("bert_glue:rte", {"data.tfds_dir": tmp_path / "tfds"})
    whole = examples(config, tmp_path / "RTE/train.tsv")
    assert examples(config, f"tfds:glue/rte:{builder.version}:train") == whole
    head, tail = (examples(config, f"tfds:glue/rte:train[{part}]") for part in (":5", "5:"))
    assert (len(head), sorted(head + tail)) == (5, whole)


def test_slices_wrong_splits_and_damage(server, tmp_path):
    publish(server, tmp_path, "RTE")

    def read(split):
        return [record for _, record in tfds.read(f"tfds:glue/rte:{split}", str(tmp_path))]

    assert read("train[25%:75%]") == read("train")[3:9]
    with pytest.raises(UserError, match=r"(?s)glue/rte:dev.*validation"):
        read("dev")
    (shard,) = tmp_path.glob("glue/rte/*/glue-train.array_record*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(UserError, match="Delete the dataset's folder"):
        read("train")


@pytest.mark.parametrize("spec", ["tfds:glue/rte", "tfds:glue/rtf:train", "tfds:gloo/rte:train"])
def test_a_wrong_name_is_not_blamed_on_the_network(tmp_path, spec):
    with pytest.raises(UserError, match="NAME/CONFIG:SPLIT") as caught:
        tfds.identity(spec, str(tmp_path))
    assert "network" not in str(caught.value)


def test_without_network_a_few_lines_say_what_to_do(server, tmp_path, capsys, caplog):
    server.stop()
    assert main(["prepare", "--config=wmt_big", f"--config.data.tfds_dir={tmp_path}"]) == 69
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) <= 5
    assert "--config.data.train=" in err
    assert [record.name for record in caplog.records if record.levelname == "WARNING"] == []
