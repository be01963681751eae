"""Fine-tune T5-small from English to German, on WMT14 or on your own pairs."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("translation")
    config.init_from = "google-t5/t5-small"
    config.data.train = "tfds:wmt14_translate/de-en:train"
    config.data.eval = "tfds:wmt14_translate/de-en:validation"  # newstest2013
    config.data.source_lang, config.data.target_lang = "en", "de"
    config.data.source_prefix = "translate English to German: "
    config.data.max_length, config.train.batch_tokens = 128, 4096
    config.train.steps, config.train.eval_every = 2000, 500
    config.train.label_smoothing = 0.0
    config.optimizer.name, config.optimizer.learning_rate = "adafactor", 1e-3
    config.optimizer.schedule, config.optimizer.warmup_steps = "constant", 0
    return config
