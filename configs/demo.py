"""English to German on synthetic sentences from a small grammar. Needs no download."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("translation")
    config.data.train = "synthetic:train"
    config.data.eval = "synthetic:dev"
    config.data.test = "synthetic:test"
    config.data.source_lang, config.data.target_lang = "en", "de"
    config.data.max_length = 32
    config.vocab.size = 384
    config.model.layers, config.model.heads = 2, 4
    config.model.hidden_size, config.model.mlp_size = 64, 128
    config.model.dropout = 0.0
    config.train.steps, config.train.batch_tokens = 700, 512
    config.optimizer.learning_rate = 6e-3
    config.decode.extra_length = 10
    return config
