"""Keys for the text that a run reads, and how masked LM hides it."""

from t5x_lite.config.keys.key import TASK, Key, resumable

KEYS = {
    "data.train": Key("", "The training SOURCE."),
    "data.eval": resumable("", "The SOURCE scored during training. It picks the best checkpoint."),
    "data.test": resumable("", "The SOURCE scored at the end. It never picks a checkpoint."),
    "data.source_lang": Key(
        "", "Translate from this language: a file suffix or column name.", when=TASK
    ),
    "data.target_lang": Key("", "Translate into this language.", when=TASK),
    "data.source_prefix": Key(
        "",
        "Text put before every source sentence, as T5 expects. `{source_lang}` and "
        "`{target_lang}` in it stand for each source's languages.",
        when=TASK,
    ),
    "data.source_suffix": Key(
        "",
        "For a decoder-only model: text between the source and its translation, in which special "
        "tokens may be spelt out. Default: the end token.",
        before="",
        when=TASK,
    ),
    "data.source_column": Key(
        "",
        "A table's source column, by name or by number from 1.",
        when=TASK,
        instead="data.text_column",
    ),
    "data.target_column": Key(
        "",
        "A table's target column, by name or by number from 1.",
        when=TASK,
        instead="data.label_column",
    ),
    "data.text_column": Key(
        "",
        "The column of text. Classification defaults to `text`.",
        when=TASK,
        instead="data.source_column",
    ),
    "data.text_pair_column": Key(
        "", "The column of the second text, if any. `none` reads one text alone.", when=TASK
    ),
    "data.label_column": Key(
        "",
        "The column of labels, tags, answers or scores; with `data.multi_label`, also "
        "several columns of 0 and 1, joined by commas.",
        when=TASK,
        instead="data.target_column",
    ),
    "data.labels": Key(
        "",
        "Label names in order, joined by commas; put one that holds a comma in double quotes. "
        "Default: those found, sorted.",
        when=TASK,
    ),
    "data.regression": Key(False, "Classification: labels are numbers to predict.", when=TASK),
    "data.glue_task": Key("", "A GLUE task, which sets columns, labels and metrics.", when=TASK),
    "data.encoding": Key(
        "utf-8",
        "The encoding of text files that have no byte order mark. `#encoding=` sets one source's.",
    ),
    "data.max_length": Key(256, "The sequence length: the tokens in one row of a batch.", low=4),
    "data.max_target_length": Key(
        int,
        "Tokens in a row of targets. Default: `data.max_length`.",
        low=4,
        before=None,
        when=TASK,
    ),
    "data.overlong": Key(
        "auto",
        "What happens to a text that does not fit a row. With `auto`, a length that you did not "
        "set grows, training stops if over 1% of the examples still do not fit, and predictions "
        "read the whole text. `cut` keeps its beginning, and `drop` leaves it out of training.",
        choices=("auto", "cut", "drop"),
        # Training drops long pairs and cuts other long texts, however many there are.
        before="unchecked",
    ),
    "data.pack": Key(True, "Sequence packing: whether several examples share a row."),
    "data.cache_dir": resumable(
        "",
        "Where vocabularies, token stores and downloads are kept. Default: "
        "`$T5X_LITE_CACHE`, or `WORKDIR/cache` on several hosts.",
    ),
    "data.tfds_dir": resumable("", "TFDS's folder. Default: `$TFDS_DATA_DIR` or TFDS's own."),
    "data.holdout": Key(
        0.0,
        "The share of `data.train` to score on instead when `data.eval` is empty. "
        "No source text is on both sides.",
        low=0,
        below=1,
        before=0.0,
    ),
    "data.holdout_version": Key(
        2,
        "How hold-outs and `data.drop_overlap` divide the data. 1 repeats the splits of earlier "
        "releases: punctuation tells texts apart, and a task's own hold-out draws examples.",
        low=1,
        below=3,
        before=1,
    ),
    "data.format": Key(
        "",
        "How files are read: a built-in format or `module:object`. Default: by suffix.",
        before="",
    ),
    "data.skip_bad_rows": Key(
        False,
        "Skip and count a table's rows that have too many or too few cells, a spreadsheet's "
        "error, or in training data no label or spans that do not fit the words.",
        before=False,
    ),
    "data.legacy_reading": Key(
        False,
        "Read files as the releases without this key did, faults included, so that their runs "
        "resume on the same examples.",
        before=True,
    ),
    "data.weights": Key(
        "",
        "A weight for each source of `data.train`, joined by commas: its share of the examples. "
        "Default: the sources are joined.",
        before="",
    ),
    "data.temperature": Key(
        float,
        "Weights from the sources' sizes, as `size ** (1 / temperature)`.",
        low=1e-3,
        before=None,
    ),
    "data.drop_duplicates": Key(
        False, "Train on only the first of examples that are alike.", before=False
    ),
    "data.drop_overlap": Key(
        False,
        "Drop training examples with a source text or translation that is in `data.eval` or "
        "`data.test`.",
        before=False,
    ),
    "data.max_length_ratio": Key(
        float,
        "Drop training pairs with one side more than this many times as long as the other, "
        "in tokens.",
        low=1,
        when=TASK,
        before=None,
    ),
    "mlm.rate": Key(
        0.15,
        "The share of tokens to predict in training. Evaluation always masks 15%.",
        low=0.001,
        below=1,
        when=TASK,
    ),
    "mlm.whole_word": Key(False, "Mask all pieces of a word together.", when=TASK),
    "mlm.documents": Key(False, "Join lines into documents, which end at blank lines.", when=TASK),
    "mlm.next_sentence": Key(
        False, "Add next-sentence prediction. Reads text as documents.", when=TASK
    ),
    "mlm.max_predictions": Key(
        int,
        "Prediction slots a row. Default: 4/3 of the expected "
        "number, rounded up to a multiple of 8.",
        low=1,
        when=TASK,
    ),
    "mlm.holdout": Key(
        0.02,
        "The share held out when `data.eval` is empty.",
        low=0,
        below=1,
        when=TASK,
        instead="data.holdout",
    ),
}
