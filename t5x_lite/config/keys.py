"""Every config key: its type, default, bounds and meaning."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Key:
    default: Any  # A type stands for "unset, but of this type".
    doc: str
    low: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()
    resumable: bool = False  # Whether it may change when a run resumes.


def _free(default: Any, doc: str, **bounds: Any) -> Key:
    return Key(default, doc, resumable=True, **bounds)


# fmt: off
KEYS: dict[str, Key] = {
    "name": _free("run", "The recipe's name; the work directory defaults to `runs/NAME`."),
    "task": Key("translation", "`translation`, `masked_lm`, `classification` or `module:object`."),
    "seed": Key(0, "The one seed: weights, order, packing, masks, dropout.", low=0, below=2**31),
    "init_from": Key("", "A MODEL to start from. Its shape and vocabulary come with it."),

    "data.train": Key("", "The training SOURCE."),
    "data.eval": _free("", "The SOURCE scored during training. It picks the best checkpoint."),
    "data.test": _free("", "The SOURCE scored at the end. It never picks a checkpoint."),
    "data.source_lang": Key("", "Translate from this language: a file suffix or column name."),
    "data.target_lang": Key("", "Translate into this language."),
    "data.source_prefix": Key("", "Text put before every source sentence, as T5 expects."),
    "data.source_column": Key("", "A table's source column, by name or by number from 1."),
    "data.target_column": Key("", "A table's target column, by name or by number from 1."),
    "data.text_column": Key("", "The column of text. Classification defaults to `text`."),
    "data.text_pair_column": Key("", "Classification: the column of the second text, if any."),
    "data.label_column": Key("", "Classification: the column of labels. Defaults to `label`."),
    "data.labels": Key("", "Label names in order, joined by commas. Default: those found, sorted."),
    "data.regression": Key(False, "Classification: labels are numbers to predict."),
    "data.glue_task": Key("", "A GLUE task, which sets columns, labels and metrics."),
    "data.encoding": Key("utf-8", "The encoding of text files that have no byte order mark."),
    "data.max_length": Key(256, "Tokens in a row.", low=4),
    "data.pack": Key(True, "Whether several examples share a row."),
    "data.cache_dir": _free("", "Where vocabularies and token stores are kept. Default: "
                                "`$T5X_LITE_CACHE`, or `WORKDIR/cache` on several hosts."),
    "data.tfds_dir": _free("", "TFDS's folder. Default: `$TFDS_DATA_DIR` or TFDS's own."),

    "vocab.path": Key("", "A vocabulary: SentencePiece, `vocab.txt` or TensorFlow subwords."),
    "vocab.size": Key(32768, "The most pieces in a vocabulary trained from `data.train`.", low=16),
    "vocab.sample": Key(1_000_000, "The most lines that a vocabulary is trained on.", low=1),
    "vocab.lowercase": Key(bool, "WordPiece: lower-case and strip accents. Default: as the "
                                 "vocabulary is; true when training one."),

    "mlm.rate": Key(0.15, "The share of tokens to predict.", low=0.001, below=1),
    "mlm.whole_word": Key(False, "Mask all pieces of a word together."),
    "mlm.documents": Key(False, "Join lines into documents, which end at blank lines."),
    "mlm.next_sentence": Key(False, "Add next-sentence prediction. Reads text as documents."),
    "mlm.max_predictions": Key(int, "Prediction slots a row. Default: 4/3 of the expected "
                                    "number, rounded up to a multiple of 8.", low=1),
    "mlm.holdout": Key(0.02, "The share held out when `data.eval` is empty.", low=0, below=1),

    "model.architecture": Key("transformer", "The model to build without `init_from`.",
                              choices=("transformer", "t5", "bert")),
    "model.layers": Key(6, "Layers in each stack.", low=1),
    "model.hidden_size": Key(512, "The model's width.", low=2),
    "model.mlp_size": Key(2048, "The feed-forward width.", low=1),
    "model.heads": Key(8, "Attention heads.", low=1),
    "model.head_size": Key(int, "The width of a head. Default: `hidden_size / heads`.", low=1),
    "model.dropout": Key(0.1, "The dropout rate; 0 turns every dropout off.", low=0, below=1),
    "model.attention_dropout": Key(float, "Another rate for attention weights.", low=0, below=1),
    "model.dtype": Key("auto", "The compute type. `auto`: float32 on a CPU, else bfloat16.",
                       choices=("auto", "float32", "bfloat16")),
    "model.remat": _free(False, "Recompute each layer in the backward pass, to save memory."),

    "train.steps": _free(int, "The run's length in steps. Overriding it clears `epochs`.", low=1),
    "train.epochs": _free(float, "The run's length in passes. Overriding it clears `steps`.",
                          low=1e-9),
    "train.batch_tokens": Key(65536, "Token slots a side in a global batch: rows x `max_length`.",
                              low=1),
    "train.batch_size": Key(32, "Classification: examples in a global batch.", low=1),
    "train.microbatches": _free(1, "Split each step into this many, to save memory.", low=1),
    "train.label_smoothing": Key(0.1, "Translation: label smoothing.", low=0, below=1),
    "train.log_every": _free(100, "Steps between lines of `metrics.jsonl`.", low=1),
    "train.eval_every": _free(2000, "Steps between evaluations; 0 for only the last.", low=0),
    "train.checkpoint_every": _free(2000, "Steps between saves; 0 for none by step. "
                                          "Every evaluated step is saved too.", low=0),
    "train.checkpoint_minutes": _free(30.0, "Save after this long without one; 0 for never.",
                                      low=0),
    "train.keep_checkpoints": _free(5, "Recent checkpoints kept, besides the best.", low=1),
    "train.best_metric": _free("", "The metric that picks the best checkpoint, averaged over "
                                   "the eval sets. Default: the task's main metric."),
    "train.profile_step": _free(0, "Profile five steps from this one into `WORKDIR/profile`.",
                                low=0),

    "optimizer.name": Key("adamw", "The optimiser.", choices=("adamw", "lamb", "adafactor")),
    "optimizer.learning_rate": Key(1e-3, "The peak rate.", low=0),
    "optimizer.schedule": Key("linear", "The rate after warm-up. `linear` and `cosine` end at 0. "
                                        "`linear_from_start` falls from step 0, as BERT's does.",
                              choices=("linear", "linear_from_start", "cosine", "rsqrt",
                                       "constant")),
    "optimizer.warmup_steps": Key(int, "Steps of linear warm-up. Default: a tenth of the run.",
                                  low=0),
    "optimizer.beta1": Key(0.9, "Decay of the first moment.", low=0, below=1),
    "optimizer.beta2": Key(0.999, "Decay of the second moment.", low=0, below=1),
    "optimizer.epsilon": Key(1e-6, "Added to the root of the second moment.", low=0),
    "optimizer.weight_decay": Key(0.01, "Decay of all weights but norms and biases.", low=0),
    "optimizer.clip_norm": Key(1.0, "The largest global gradient norm; 0 for no clipping.", low=0),

    "eval.batch_size": _free(32, "Rows in a batch of evaluation, decoding or prediction.", low=1),
    "eval.checkpoint": _free("latest", "The weights that are scored at the end and that the run "
                                       "stands for: `latest`, `best`, a step or `avg:K`."),
    "eval.max_examples": _free(0, "Score only each set's first examples; 0 for all.", low=0),
    "eval.bleu_tokenizer": _free("13a", "sacrebleu's tokenisation.",
                                 choices=("13a", "intl", "zh", "char", "none")),

    "decode.beam_size": _free(4, "The beam's width; 1 is greedy.", low=1),
    "decode.alpha": _free(0.6, "Scores are divided by `((5 + length) / 6) ** alpha`.", low=0),
    "decode.temperature": _free(0.0, "Above 0, sample instead of searching.", low=0),
    "decode.top_k": _free(0, "Sample among this many likeliest tokens; 0 for all.", low=0),
    "decode.extra_length": _free(50, "Tokens that an output may run past its source.", low=0),
    "decode.max_source_length": _free(256, "Longer sources are truncated and counted.", low=2),

    "mesh.data": _free(-1, "Devices that split the batch; -1 takes those left over.", low=-1),
    "mesh.fsdp": _free(1, "Devices that split the batch, weights and optimiser state.", low=-1),
    "mesh.model": _free(1, "Devices that split heads, feed-forward and vocabulary.", low=-1),

    "hosts.platform": _free("", "Fail unless the devices are of this kind.",
                            choices=("", "cpu", "gpu", "tpu")),
    "hosts.coordinator": _free("", "`HOST:PORT` of process 0, or `$T5X_LITE_COORDINATOR`."),
    "hosts.count": _free(int, "The number of processes, or `$T5X_LITE_PROCESS_COUNT`.", low=1),
    "hosts.index": _free(int, "This process's number, or `$T5X_LITE_PROCESS_ID`.", low=0),
    "hosts.timeout": _free(300, "Seconds until a missing or dead peer ends the run.", low=1),
}

_BERT_BASE = {
    "model.architecture": "bert", "model.layers": 12, "model.hidden_size": 768,
    "model.mlp_size": 3072, "model.heads": 12, "vocab.size": 30522, "data.max_length": 128,
}

TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "translation": {
        "optimizer.beta2": 0.997, "optimizer.epsilon": 1e-9, "optimizer.weight_decay": 0.0,
        "optimizer.clip_norm": 0.0,
    },
    "masked_lm": {**_BERT_BASE, "optimizer.name": "lamb"},
    "classification": {**_BERT_BASE, "optimizer.learning_rate": 2e-5},
}
# fmt: on
