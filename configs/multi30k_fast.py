"""`multi30k`'s quality, much sooner: Muon, rotary positions, SwiGLU and a shallow decoder."""

from t5x_lite.config import Config, load


def get_config() -> Config:
    config = load("multi30k")
    config.name = "multi30k_fast"
    config.vocab.size = 6144
    config.model.layers, config.model.decoder_layers, config.model.mlp_size = 4, 2, 256
    config.model.positions, config.model.gated, config.model.activation = "rotary", True, "silu"
    config.model.branch_scale = 0.1
    config.model.dropout, config.model.attention_dropout = 0.1, 0.0
    config.train.steps, config.train.batch_tokens = 1500, 1536  # 24 rows, which 8 devices share.
    config.train.eval_every = 0
    config.optimizer.name, config.optimizer.learning_rate = "muon", 7e-3
    # On so small a batch, the usual five rounds of orthogonalising would be a quarter of the step.
    rough = {"ns_steps": 3, "preconditioning": "aol"}
    config.optimizer.options = {"consistent_rms": 0.4, "beta": 0.9, **rough}
    config.optimizer.warmup_steps, config.optimizer.weight_decay = 40, 0.1
    config.decode.alpha, config.decode.extra_length = 1.3, 20
    return config
