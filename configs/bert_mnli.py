"""BERT-Large on MNLI, as in Google's tutorial."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("classification")
    config.init_from = "google-bert/bert-large-uncased"
    config.data.glue_task = "mnli"
    config.data.train = "tfds:glue/mnli:train"
    config.data.eval = "tfds:glue/mnli:validation_matched,tfds:glue/mnli:validation_mismatched"
    config.train.epochs, config.train.batch_size = 1.0, 32
    config.optimizer.learning_rate = 2e-5
    config.mesh.data, config.mesh.fsdp = 1, -1
    return config
