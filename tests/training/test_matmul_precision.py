import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import build, mesh, tiny

from t5x_lite import sharding
from t5x_lite.ops import precision
from t5x_lite.ops.products import linear
from t5x_lite.runs import workdir
from t5x_lite.runs.task_trainer import TaskTrainer
from t5x_lite.training.step import StepOptions, Trainer


@pytest.mark.parametrize(("asked", "given"), [("", "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_every_product_of_the_step_has_the_precision_that_was_asked_for(asked, given):
    def loss(params, batch, seed):
        return {"loss": linear(batch, params["matrix"]).sum() ** 2, "weight": 1.0}

    params = {"matrix": jnp.ones((4, 4))}
    options = StepOptions(matmul_precision=asked)
    trainer = Trainer(loss, optax.sgd(1.0), params, mesh(), options=options)
    batch = jax.ShapeDtypeStruct((1, 4), jnp.float32)
    text = trainer.step.lower(trainer.abstract_state, batch).as_text()
    assert set(re.findall(r"precision = \[(\w+)", text)) == {given}


@pytest.mark.parametrize(("layout", "outputs"), [("io", 8), ("io", 64), ("oi", 64)])
def test_bfloat16_products_round_their_inputs_and_nothing_else(layout, outputs):
    rng = np.random.default_rng(0)
    x, matrix, dy = (
        rng.normal(size=n).astype("f4") for n in [(40, 8), (8, outputs), (40, outputs)]
    )

    def both_ways(x, matrix, dy):
        def product(x, matrix):
            return linear(x, matrix if layout == "io" else matrix.T, layout)

        with jax.default_matmul_precision("bfloat16"):
            y, backward = jax.vjp(product, x, matrix)
            return y, *backward(dy)

    found = sharding.jit(both_ways, mesh())(x, matrix, dy)
    a, b, c = (each.astype(jnp.bfloat16).astype(float) for each in (x, matrix, dy))
    for ours, right in zip(found, [a @ b, c @ b.T, a.T @ c], strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, right, atol=1e-5)
    assert abs(found[0] - x @ matrix).max() > 1e-3


@pytest.mark.parametrize(
    ("has_it", "changes", "wanted"),
    [
        (True, {}, "bfloat16"),
        (False, {}, ""),
        (True, {"model__hidden_size": 64}, ""),
        (True, {"model__dtype": "float32"}, ""),
        (True, {"train__bfloat16_products": False}, ""),
        (False, {"train__bfloat16_products": True}, "bfloat16"),
    ],
)
def test_auto_rounds_only_where_it_pays(has_it, changes, wanted, monkeypatch):
    monkeypatch.setattr(precision, "__cpu_features__", {"AVX512BF16": has_it})
    task, _ = build(tiny(**{"model__hidden_size": 128} | changes))
    assert TaskTrainer(task, mesh(), 1).options.matmul_precision == wanted


def test_a_run_from_before_the_key_goes_on_without_rounding():
    stored = tiny().to_dict()
    del stored["train"]["bfloat16_products"]
    assert workdir.as_begun(tiny(), {"config": stored}).train.bfloat16_products is False
