"""A tiny BERT learns to fill in synthetic German sentences. Needs no download."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("masked_lm")
    config.data.train = "synthetic:train"
    config.data.eval = "synthetic:dev"
    config.data.max_length = 32
    config.vocab.size, config.vocab.lowercase = 256, False
    config.model.layers, config.model.heads = 2, 4
    config.model.hidden_size, config.model.mlp_size = 64, 128
    config.model.dropout = 0.0
    config.train.steps, config.train.batch_tokens = 1500, 1024
    config.train.log_every = 250
    config.optimizer.name, config.optimizer.learning_rate = "adamw", 3e-3
    return config
