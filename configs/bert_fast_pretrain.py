"""`bert_large_muon` with what made a small encoder learn sooner: --config.data.train=FILES.

`bert_fast_pretrain:small` is the size at which it was tuned, and takes a minute on a CPU. The
default is BERT-Base's size, which is a starting point: it has never run.
"""

from t5x_lite.config import Config, load
from t5x_lite.errors import UserError


def get_config(size: str = "base") -> Config:
    config = load("bert_large_muon")
    config.name = "bert_fast_pretrain"
    config.mlm.rate, config.model.remat = 0.3, False
    config.optimizer.schedule = "wsd"
    muon: dict[str, object] = {"consistent_rms": 0.4, "beta": 0.9}
    if size == "base":
        config.model.layers, config.model.heads = 12, 12
        config.model.hidden_size, config.model.mlp_size = 768, 2048
        config.model.window = 16
        config.train.steps = 100_000
    elif size == "small":
        config.model.layers, config.model.heads = 2, 2
        config.model.hidden_size, config.model.mlp_size = 128, 352
        config.model.window, config.mlm.max_predictions = 4, 48
        config.vocab.size, config.data.max_length = 4096, 128
        config.train.steps, config.train.batch_tokens, config.train.eval_every = 800, 2048, 0
        config.optimizer.learning_rate, config.optimizer.warmup_steps = 8e-3, 30
        config.optimizer.decay_steps = 450
        muon |= {"ns_steps": 3, "preconditioning": "aol"}
    else:
        raise UserError(f"bert_fast_pretrain has the sizes base and small, not {size!r}.")
    config.optimizer.options = muon
    return config
