"""Learning-rate schedules and optimisers, from optax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from t5x_lite.config import Config


def schedule(settings: Config, steps: int) -> optax.Schedule:
    """The rate of update `count + 1`. `settings` is `config.optimizer`."""
    warmup = steps // 10 if settings.warmup_steps is None else settings.warmup_steps

    def rate(count: Any) -> jax.Array:
        step = jnp.asarray(count, jnp.float32) + 1
        done = jnp.clip((step - 1 - warmup) / max(steps - warmup, 1), 0, 1)
        decay = {
            "constant": 1.0,
            "linear": 1 - done,
            "linear_from_start": jnp.where(step <= warmup, 1, jnp.maximum(1 - count / steps, 0)),
            "cosine": 0.5 + 0.5 * jnp.cos(jnp.pi * done),
            "rsqrt": jnp.sqrt(max(warmup, 1) / jnp.maximum(step, warmup)),
        }[settings.schedule]
        return settings.learning_rate * jnp.minimum(step / max(warmup, 1), 1) * decay

    return rate


def _matrices(params: Any) -> Any:
    """Biases and norm scales are vectors. They get no weight decay and no trust ratio."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def optimizer(settings: Config, rate: optax.Schedule) -> optax.GradientTransformation:
    """Without clipping, which the step does because it needs the norm anyway."""
    decay = optax.add_decayed_weights(settings.weight_decay, _matrices)
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    direction = {
        "adamw": [adam, decay],
        # optax.lamb would apply the trust ratio to norms and biases too.
        "lamb": [adam, decay, optax.masked(optax.scale_by_trust_ratio(), _matrices)],
        # Without a rate optax.adafactor ends on a change of sign, which is undone here.
        "adafactor": [optax.adafactor(), optax.scale(-1), decay],
    }[settings.name]
    return optax.chain(*direction, optax.scale_by_learning_rate(rate))
