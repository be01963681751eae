"""The classic recipe on news, sized for a CPU: --config.data.train=CORPUS --config.data.eval=DEV.

It was tuned on News Commentary's 270,000 English-German pairs, as the control of `news_fast`.
"""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("translation")
    config.data.source_lang, config.data.target_lang = "en", "de"
    config.data.max_length, config.data.overlong = 128, "drop"
    config.vocab.size = 8192
    config.model.layers, config.model.heads = 3, 4
    config.model.hidden_size, config.model.mlp_size = 128, 512
    config.model.dropout = 0.0  # The run is too short to overfit.
    config.train.steps, config.train.batch_tokens = 5000, 3072
    config.train.eval_every = 0
    config.optimizer.learning_rate = 8e-3
    config.optimizer.beta2, config.optimizer.clip_norm = 0.98, 1.0
    config.decode.alpha, config.decode.extra_length = 1.0, 20
    return config
