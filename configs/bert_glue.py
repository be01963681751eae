"""BERT-Base on a GLUE task, as in --config=bert_glue:rte, or on your own labelled table."""

from t5x_lite.config import Config, defaults
from t5x_lite.data import glue


def get_config(task: str = "") -> Config:
    config = defaults("classification")
    config.init_from = "google-bert/bert-base-uncased"
    if task:
        config.data.glue_task = task
        config.data.train, config.data.eval = glue.tfds_splits(task)
    config.train.epochs, config.train.batch_size = 3.0, 32
    config.optimizer.learning_rate = 2e-5
    return config
