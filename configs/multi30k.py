"""A small Transformer on Multi30k's English-German image captions, sized for a laptop."""

from t5x_lite.config import Config, defaults

PUBLISHER = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw"


def get_config() -> Config:
    config = defaults("translation")
    config.data.train = f"{PUBLISHER}/train"
    config.data.eval = f"{PUBLISHER}/val"
    config.data.test = f"{PUBLISHER}/test_2016_flickr"
    config.data.source_lang, config.data.target_lang = "en", "de"
    config.data.max_length = 64
    config.vocab.size = 4096
    config.model.layers, config.model.heads = 3, 4
    config.model.hidden_size, config.model.mlp_size = 128, 512
    config.train.steps, config.train.batch_tokens = 3600, 2048
    config.train.eval_every = 1200
    config.optimizer.learning_rate = 4e-3
    config.optimizer.beta2, config.optimizer.clip_norm = 0.98, 1.0
    config.decode.alpha = 1.0
    return config
