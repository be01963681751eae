"""Our best translator of Multi30k's raw text, which trains within an hour on a CPU."""

from t5x_lite.config import Config, load


def get_config() -> Config:
    config = load("multi30k_fast")
    config.name = "multi30k_best"
    config.model.decoder_layers, config.model.mlp_size = 3, 320
    config.model.dropout = 0.2
    config.train.steps, config.train.batch_tokens = 5500, 2048
    config.optimizer.learning_rate, config.optimizer.warmup_steps = 5e-3, 100
    return config
