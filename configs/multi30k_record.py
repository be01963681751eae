"""Multi30k as papers report it: trained and scored on the publisher's lower-cased, tokenised text.

Beyond `multi30k_best` it trains for longer, and regularises with R-Drop and subword sampling.
"""

from t5x_lite.config import Config, load

PUBLISHER = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/tok"


def get_config() -> Config:
    config = load("multi30k_best")
    config.name = "multi30k_record"
    config.data.train = f"{PUBLISHER}/train.lc.norm.tok"
    config.data.eval = f"{PUBLISHER}/val.lc.norm.tok"
    config.data.test = f"{PUBLISHER}/test_2016_flickr.lc.norm.tok"
    config.vocab.size, config.vocab.dropout = 5120, 0.05
    config.model.mlp_size = 384
    config.train.steps, config.train.r_drop = 8000, 2.0
    config.eval.bleu_tokenizer = "none"
    config.decode.beam_size, config.decode.alpha = 5, 1.7
    config.decode.sentences = "false"
    return config
