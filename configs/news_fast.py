"""`news` with the model and the optimiser of `multi30k_fast`, in under half the time."""

from t5x_lite.config import Config, load


def get_config() -> Config:
    config = load("news")
    config.name = "news_fast"
    config.model.layers, config.model.decoder_layers, config.model.mlp_size = 4, 2, 256
    config.model.positions, config.model.gated, config.model.activation = "rotary", True, "silu"
    config.model.branch_scale = 0.1
    config.train.steps = 2100
    config.optimizer.name, config.optimizer.learning_rate = "muon", 1e-2
    rough = {"ns_steps": 3, "preconditioning": "aol"}
    config.optimizer.options = {"consistent_rms": 0.4, "beta": 0.9, **rough}
    config.optimizer.warmup_steps, config.optimizer.weight_decay = 40, 0.1
    return config
