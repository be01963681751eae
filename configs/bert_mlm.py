"""Continue a published BERT's masked-LM training, with LAMB: --config.data.train=FILE."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("masked_lm")
    config.init_from = "google-bert/bert-base-uncased"
    config.data.max_length, config.train.batch_tokens = 128, 256 * 128
    config.train.epochs = 3.0
    config.train.eval_every = 1000
    config.optimizer.name, config.optimizer.learning_rate = "lamb", 5e-4
    return config
