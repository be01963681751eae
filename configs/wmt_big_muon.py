"""`wmt_big` with the choices of `news_fast`. A starting point: it has never run at this size."""

from t5x_lite.config import Config, load


def get_config() -> Config:
    config = load("wmt_big")
    config.name = "wmt_big_muon"
    config.model.layers, config.model.decoder_layers = 8, 4
    config.model.positions, config.model.gated, config.model.activation = "rotary", True, "silu"
    config.model.mlp_size = 2816  # Three matrices of about the size of the classic two.
    config.model.branch_scale, config.model.attention_dropout = 0.1, 0.0
    config.train.steps = 50_000
    config.eval.checkpoint = "latest"  # The rate ends at 0, which does what averaging would.
    # On news, the best rate for these options was 1.25 times the classic recipe's.
    config.optimizer.name = "muon"
    config.optimizer.learning_rate *= 1.25
    config.optimizer.options = {"consistent_rms": 0.4, "beta": 0.9}
    config.optimizer.schedule, config.optimizer.warmup_steps = "linear", 1000
    config.optimizer.weight_decay = 0.1
    config.optimizer.beta2, config.optimizer.clip_norm = 0.98, 1.0
    return config
