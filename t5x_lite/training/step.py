"""The training state, and the step that advances it."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from t5x_lite import sharding
from t5x_lite.inference.runner import Batch, Params
from t5x_lite.ops.dropout import derive
from t5x_lite.tasks.objective import Sums, loss_terms
from t5x_lite.training import controls
from t5x_lite.training.adapters import Adapter
from t5x_lite.training.stacked_state import Names, StackedStep, Stacks


class State(NamedTuple):
    step: jax.Array  # The number of updates made so far.
    params: Params
    optimizer: optax.OptState


# From parameters, a batch and a seed for dropout to sums over the batch: at least `loss` and the
# `weight` to divide it by.
LossFunction = Callable[[Params, Batch, jax.Array], Sums]
StepFunction = Callable[[State, Batch], tuple[State, Sums]]


def gradients(
    loss: LossFunction, params: Params, batch: Batch, seed: jax.Array, microbatches: int = 1
) -> tuple[Params, Sums]:
    """Returns the gradients of the whole batch's mean loss, accumulated over microbatches."""
    # Weights depend on the batch alone, so the compiler drops the model from this pass.
    totals = loss(params, batch, seed) if microbatches > 1 else None

    def mean_loss(params: Params, part: Batch, seed: jax.Array) -> tuple[Any, Sums]:
        sums = loss(params, part, seed)
        return sum(loss_terms(sums, jax.lax.stop_gradient(totals or sums)).values()), sums

    gradient = jax.grad(mean_loss, has_aux=True)
    if microbatches == 1:
        return gradient(params, batch, seed)

    def accumulate(total: Any, index: jax.Array) -> tuple[Any, None]:
        # A microbatch takes every n-th row, so that each device works on rows that it holds.
        part = jax.tree.map(lambda x: x.reshape(-1, microbatches, *x.shape[1:])[:, index], batch)
        return jax.tree.map(jnp.add, total, gradient(params, part, derive(seed, index))), None

    zeros = jax.tree.map(jnp.zeros_like, (params, totals))
    return jax.lax.scan(accumulate, zeros, jnp.arange(microbatches))[0]


@dataclass(frozen=True)
class StepOptions:
    seed: int = 0  # Of dropout, and of LoRA's first factors.
    microbatches: int = 1
    clip_norm: float = 0.0  # The largest global norm of the gradients, or 0 for no clipping.
    # What the inputs of float32 products are rounded to: "tensorfloat32", "bfloat16" or nothing.
    matmul_precision: str = ""


class Trainer:
    """A loss and an optimiser as a jitted `step`, with the state split over a mesh."""

    def __init__(
        self,
        loss: LossFunction,
        optimizer: optax.GradientTransformation,
        params: Params,
        mesh: Mesh,
        axes: sharding.AxesByPath | None = None,
        adapter: Adapter | None = None,
        options: StepOptions | None = None,
        stacks: Iterable[Names] = (),
    ) -> None:
        """Only the shapes of `params` are used. `axes` are those that the layers declare.

        The layers in each of `stacks` are scanned, and the optimiser is compiled for one of them.
        """
        self.loss, self.optimizer, self.mesh = loss, optimizer, mesh
        self.adapter, self.options = adapter or Adapter(params), options or StepOptions()
        shapes = jax.eval_shape(self._start, params)
        self.abstract_state: State = sharding.with_shardings(mesh, shapes, axes)
        layout = sharding.shardings_of(self.abstract_state)
        self.start = jax.jit(self._start, out_shardings=layout, donate_argnums=0)
        self._stacks = Stacks.of(stacks, shapes)
        stacked = self._stacks.stacked(self.abstract_state)
        step = self.jit_step(sharding.shardings_of(stacked))
        self.step: Any = StackedStep(step, self._stacks, stacked) if self._stacks.layers else step
        model_layout = sharding.shardings_of(sharding.with_shardings(mesh, params, axes))
        self._weights = jax.jit(self._averaged_and_merged, out_shardings=model_layout)

    def jit_step(self, layout: State) -> Any:
        """Returns the jitted step for a state with this layout. It reuses the state's memory."""
        return sharding.jit(
            self._step,
            self.mesh,
            in_shardings=(layout, sharding.batch_sharding(self.mesh)),
            out_shardings=(layout, sharding.replicated(self.mesh)),
            donate_argnums=0,
        )

    def _start(self, params: Params) -> State:
        params = self.adapter.start(params, jax.random.key(self.options.seed))
        return State(jnp.int32(0), params, self.optimizer.init(self.adapter.trained(params)))

    def _step(self, state: State, batch: Batch) -> tuple[State, Sums]:
        adapter, options, stacks = self.adapter, self.options, self._stacks

        def loss(trained: Params, batch: Batch, seed: jax.Array) -> Sums:
            params = adapter.merged(adapter.updated(state.params, trained))
            return self.loss(stacks.for_model(params), batch, seed)

        trained, seed = adapter.trained(state.params), derive(jnp.uint32(options.seed), state.step)
        precision = options.matmul_precision
        with jax.default_matmul_precision(precision) if precision else nullcontext():
            grads, sums = gradients(loss, trained, batch, seed, options.microbatches)
        norm = optax.tree.norm(grads)
        if limit := options.clip_norm:
            grads = optax.tree.scale(limit / jnp.maximum(norm, limit), grads)
        updates, optimizer = stacks.update(self.optimizer, grads, state.optimizer, trained)
        params = adapter.updated(state.params, optax.apply_updates(trained, updates))
        metrics = self.metrics(state, sums) | {"grad_norm": norm}
        return State(state.step + 1, params, optimizer), metrics

    def metrics(self, state: State, sums: Sums) -> Sums:
        """Returns the sums with each loss as a mean. `loss` is the total that was minimised."""
        terms = loss_terms(sums, sums)
        return sums | terms | {"loss": sum(terms.values())}

    @property
    def scores_other_weights(self) -> bool:
        """Whether `weights` differ from the state's parameters."""
        return bool(self.adapter.targets or controls.averages(self.abstract_state.optimizer))

    def _averaged_and_merged(self, params: Params, optimizer: optax.OptState) -> Params:
        average = controls.averaged(optimizer, self.adapter.trained(params))
        return self.adapter.merged(self.adapter.updated(params, average))

    def weights(self, state: State) -> Params:
        """Returns the parameters to score and to export: averaged, and with LoRA merged in."""
        if not self.scores_other_weights:
            return state.params
        return self._weights(state.params, state.optimizer)
