"""A translator of under 5 MB in int8, distilled from the run of `t5_translate` on Multi30k."""

from t5x_lite.config import Config, load


def get_config() -> Config:
    config = load("multi30k_fast")
    config.name = "multi30k_student"
    config.distill.teacher, config.distill.beam_size = "runs/t5_translate", 1
    config.train.steps, config.optimizer.learning_rate = 3000, 5e-3
    config.decode.beam_size = 1  # A distilled student gains little from a beam.
    return config
