"""BERT-Base on SST-2."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("classification")
    config.init_from = "google-bert/bert-base-uncased"
    config.data.glue_task = "sst2"
    config.data.train = "tfds:glue/sst2:train"
    config.data.eval = "tfds:glue/sst2:validation"
    config.train.epochs, config.train.batch_size = 3.0, 32
    config.optimizer.learning_rate = 2e-5
    return config
