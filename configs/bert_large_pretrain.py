"""BERT-Large from scratch, with LAMB: --config.data.train=FILES, as documents."""

from t5x_lite.config import Config, defaults


def get_config() -> Config:
    config = defaults("masked_lm")
    config.mlm.documents = config.mlm.next_sentence = config.mlm.whole_word = True
    config.data.max_length, config.train.batch_tokens = 512, 256 * 512
    config.model.layers, config.model.heads = 24, 16
    config.model.hidden_size, config.model.mlp_size = 1024, 4096
    config.model.remat = True
    config.train.steps, config.train.eval_every = 1_000_000, 10_000
    config.optimizer.name, config.optimizer.learning_rate = "lamb", 4.4e-4
    config.optimizer.warmup_steps = 10_000
    config.mesh.data, config.mesh.fsdp = 1, -1
    return config
