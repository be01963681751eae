"""Tiny random models made by transformers, and their outputs beside ours."""

import functools
import io
import json
import pathlib
import tempfile
import zlib

import jax
import numpy as np
import pytest
import sentencepiece
import tokenizers

from t5x_lite.io.sources import synthetic
from t5x_lite.vocab import SentencePiece, WordPiece

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

TEXTS = [record[side] for _, record in synthetic.read("synthetic:dev") for side in ("en", "de")]
SOURCES = ["the king sees a small cow", "Der Hund hört."]
TARGETS = ["der König", "Die kluge Maus hilft"]
LENGTH, POSITIONS = 48, 64
_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_BERT |= {"num_hidden_layers": 2, "max_position_embeddings": POSITIONS}
_ROBERTA = _BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 2, "num_layers": 2}
_T5 |= {"num_decoder_layers": 1, "relative_attention_num_buckets": 8}
_T5 |= {"relative_attention_max_distance": 10, "decoder_start_token_id": 0}
_BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1}
_BART |= {f"{side}coder_ffn_dim": 24 for side in ("en", "de")}
_BART |= {f"{side}coder_attention_heads": 2 for side in ("en", "de")}
_BART |= {"max_position_embeddings": POSITIONS}
ENCODERS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": {"dim": 16, "hidden_dim": 24, "n_heads": 2, "n_layers": 2},
    "modernbert": _BERT | {"local_attention": 4, "classifier_pooling": "mean"},
}
TRANSLATORS = {
    "t5": _T5,
    "mt5": _T5,
    "bart": _BART,
    "marian": _BART | {"activation_function": "swish", "scale_embedding": True},
}
CLASSES = {
    "masked_lm": transformers.AutoModelForMaskedLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "tagging": transformers.AutoModelForTokenClassification,
    "question_answering": transformers.AutoModelForQuestionAnswering,
    "embedding": transformers.AutoModel,
    "translation": transformers.AutoModelForSeq2SeqLM,
}
LABELS = {"classification": ["present", "future", "past"], "tagging": ["O", "B-PER", "I-PER"]}


def _unigram(texts=TEXTS, **ids):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts + SOURCES + TARGETS),
        model_writer=(out := io.BytesIO()),
        **{"vocab_size": 150, "hard_vocab_limit": False, "minloglevel": 2, **ids},
    )
    return out.getvalue()


def _tokenizer_files(kind):
    if kind in ("bert", "distilbert"):
        return {"vocab.txt": WordPiece.train(TEXTS, 200).serialize()}
    if kind in ("t5", "mt5"):
        return {"spiece.model": _unigram(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)}
    if kind == "xlm-roberta":
        return {"sentencepiece.bpe.model": _unigram()}
    if kind == "marian":
        models = {"source.spm": _unigram(TEXTS[::2]), "target.spm": _unigram(TEXTS[1::2])}
        sides = map(SentencePiece, models.values())
        pieces = sorted({side.piece(at) for side in sides for at in range(3, side.size)})
        table = {piece: at for at, piece in enumerate(["</s>", "<unk>", *pieces, "<pad>"])}
        return models | {"vocab.json": json.dumps(table).encode()}
    bpe, special = tokenizers.ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    bpe.train_from_iterator(TEXTS, 450, show_progress=False, special_tokens=special)
    model = json.loads(bpe.to_str())["model"]
    merges = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    return {"vocab.json": json.dumps(model["vocab"]).encode(), "merges.txt": merges.encode()}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def tokenizer(kind):
    folder = pathlib.Path(_scratch().name, kind)
    folder.mkdir()
    for name, content in _tokenizer_files(kind).items():
        (folder / name).write_bytes(content)
    like = {"modernbert": "roberta", "mt5": "t5"}.get(kind, kind)
    (folder / "config.json").write_text(json.dumps({"model_type": like}))
    return transformers.AutoTokenizer.from_pretrained(folder)


def fields(kind, task, words=None):
    """Of a tiny model's config."""
    words = words or tokenizer(kind)
    found = (ENCODERS | TRANSLATORS)[kind] | {"vocab_size": len(words)}
    found |= {f"{role}_token_id": getattr(words, f"{role}_token_id") for role in ("pad", "eos")}
    if kind == "marian":
        found |= {"decoder_start_token_id": words.pad_token_id}
    if kind == "modernbert":
        found |= {f"{role}_token_id": 0 for role in ("bos", "cls", "sep")}
    return found | ({"id2label": dict(enumerate(LABELS[task]))} if task in LABELS else {})


def shaken(model):
    """Every bias and norm matters. A weight depends on its name and shape alone."""
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if weight.requires_grad or name == "final_logits_bias":
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            values = 0.3 * rng.standard_normal(weight.shape, np.float32)
            weight.data = torch.tensor(values + (weight.ndim == 1 and name.endswith("weight")))
    return model.eval()


def make(folder, kind, task, words=None, **changes):
    """Saves a tiny model with its tokenizer."""
    config = transformers.AutoConfig.for_model(kind, **fields(kind, task, words) | changes)
    model = CLASSES[task].from_config(config)
    if kind == "mt5":
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    shaken(model).save_pretrained(folder)
    (words or tokenizer(kind)).save_pretrained(folder)
    return model


def load(folder, task):
    """transformers must find every weight that it needs."""
    model, found = CLASSES[task].from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return model


def encode(words, task, sources=SOURCES, targets=TARGETS):
    """transformers' arguments for each text. A classifier gets pairs."""
    if task == "translation":
        return [words(x, text_target=y) for x, y in zip(sources, targets, strict=True)]
    pairs = task in ("classification", "question_answering")
    return [words(x, y if pairs else None) for x, y in zip(sources, targets, strict=True)]


def their_outputs(model, examples):
    """Logits, an example at a time and without padding."""
    found = []
    for example in examples:
        with torch.no_grad():
            output = model(**{name: torch.tensor([ids]) for name, ids in example.items()})
        if "start_logits" in output:
            found.append(torch.stack([output.start_logits, output.end_logits], -1)[0].numpy())
        else:
            found.append(output.get("logits", output[0])[0].numpy())
    return found


def _rows(groups, name, length):
    """A row for each group of examples."""
    names = ("tokens", "types", "positions", "segments")
    arrays = {each: np.zeros((len(groups), length), np.int32) for each in names}
    for row, group in enumerate(groups):
        start = 0
        for number, example in enumerate(group, 1):
            ids = example[name]
            values = ids, example.get("token_type_ids", 0), np.arange(len(ids)), number
            for each, value in zip(names, values, strict=True):
                arrays[each][row, start : start + len(ids)] = value
            start += len(ids)
    return arrays


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(module, method, params, *arguments):
    return module.apply({"params": params}, *arguments, method=method)


def our_outputs(task, params, groups, length=LENGTH):
    """The logits of each example, where each group shares a row."""
    inputs = scored = _rows(groups, "input_ids", length)
    name, arguments = task.config.task, ()
    if name == "translation":
        arguments = (scored := _rows(groups, "labels", length),)
    elif name == "masked_lm":
        arguments = (np.broadcast_to(np.arange(length), (len(groups), length)),)
    elif name == "classification":
        numbers = np.arange(1, 1 + max(map(len, groups)))
        arguments = ((inputs["segments"][:, None] == numbers[:, None]).argmax(-1),)
    methods = {"masked_lm": "pretrain", "classification": "classify", "tagging": "tag_logits"}
    method = (methods | {"question_answering": "span_logits"}).get(name)
    params = jax.device_put(params, jax.devices()[0])
    output = _apply(task.module, method, params, inputs, *arguments)
    output = np.asarray(output[0] if name == "masked_lm" else output)
    if name in ("masked_lm", "translation"):
        output = output[..., : task.shape.vocab_size]
    return [
        output[row, slot if name == "classification" else scored["segments"][row] == slot + 1]
        for row, group in enumerate(groups)
        for slot in range(len(group))
    ]


def largest_error(ours, theirs):
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    return max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True))


def opened(folder, **overrides):
    """A MODEL's task and its parameters on one device."""
    from support import mesh

    from t5x_lite import tasks
    from t5x_lite.api.opening import open_model
    from t5x_lite.training import parameters

    model = open_model(folder, None, overrides, trust_task=True)
    task = tasks.find(model.config.task)(model.config, model, "cpu")
    return task, parameters.create(task, mesh(), complete=True)


def assert_agree(ours, theirs, examples):
    """Each example in a row of its own, and then all in one row."""
    groups = [*([example] for example in examples), examples]
    found = our_outputs(*ours, groups)
    assert largest_error(found, 2 * their_outputs(theirs, examples)) < 1e-4
    return found


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
