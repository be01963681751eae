"""The trainer that a config describes. This is where the keys of the step are read."""

import logging
import math

import jax
import optax
from jax.sharding import Mesh

from t5x_lite import sharding
from t5x_lite.config import Config
from t5x_lite.data.batches import BatchOrder
from t5x_lite.errors import UserError
from t5x_lite.inference.runner import Params
from t5x_lite.ops.precision import cpu_gains_from_bfloat16
from t5x_lite.tasks.objective import Sums
from t5x_lite.tasks.task import Task
from t5x_lite.training import controls, optimizers, parameters
from t5x_lite.training.adapters import Adapter, Lora
from t5x_lite.training.step import State, StepOptions, Trainer

log = logging.getLogger(__name__)
_DEEP = 32  # `model.scan=auto` scans a stack with more layers than this,
_COPIED_GIB = 2  # unless a device holds more of the parameters: saving them would take a copy.


def run_length(config: Config, schedule: BatchOrder) -> int:
    if not (config.train.steps or config.train.epochs):
        raise UserError("Give the run's length with train.steps or train.epochs.")
    if config.train.steps:
        return config.train.steps
    steps = min(config.train.epochs * schedule.steps_per_epoch, 1e300)  # Never infinite.
    return max(math.ceil(steps - 1e-9), 1)


def learning_rate(config: Config, steps: int) -> optax.Schedule:
    keys = config.optimizer
    return optimizers.schedule(
        keys.schedule, keys.learning_rate, steps, keys.warmup_steps, keys.decay_steps
    )


def optimizer_options(config: Config) -> optimizers.OptimizerOptions:
    keys, more = config.optimizer, config.optimizer.options.to_dict()
    if keys.name == "muon" and not keys.muon_stacks:
        more["stacks"] = False
    return optimizers.OptimizerOptions(
        keys.name, keys.beta1, keys.beta2, keys.epsilon, keys.weight_decay, more
    )


def _untrained(task: Task) -> tuple[str, ...]:
    """Returns the top-level parameters that a pretrained model may have no good values for."""
    tables = ("tokens", "logits") if task.config.vocab.add_words else ()
    return *task.heads, *task.family.optional, *tables


def _stacks_to_scan(task: Task, params: Params, mesh: Mesh) -> list[tuple[str, ...]]:
    """Returns the names of each stack's layers, if the state may hold them in shared arrays."""
    scan, keys = task.config.model.scan, task.config.optimizer
    # Another optimiser may tell layers apart, or take statistics over all of them.
    if scan == "false" or keys.name not in optimizers.BUILT_IN or keys.layer_decay != 1:
        return []
    if scan == "true":
        return [stack.names for stack in task.stacks]
    if sharding.device_gib(params) > _COPIED_GIB:
        return []
    large = sharding.gathers_by_layer(mesh, params, task.options.dtype, "auto")
    return [x.names for x in task.stacks if x.built_in and (large or len(x.names) > _DEEP)]


def _matmul_precision(task: Task, mesh: Mesh) -> str:
    """Returns what the step rounds the inputs of its float32 products to, if anything."""
    config, rounds = task.config, task.config.train.bfloat16_products
    if rounds is None and config.model.dtype == "auto" and mesh.devices.flat[0].platform == "cpu":
        rounds = cpu_gains_from_bfloat16(task.shape.hidden_size)
    if rounds and task.options.dtype == "float32":
        log.info("Training rounds the inputs of matrix products to bfloat16")
        return "bfloat16"
    return "tensorfloat32" if config.train.tf32 else ""


class TaskTrainer(Trainer):
    """The trainer of a task, for a run of `steps` updates."""

    def __init__(self, task: Task, mesh: Mesh, steps: int) -> None:
        self.task, config = task, task.config
        params = parameters.abstract(task, mesh)
        sharding.report_undeclared(mesh, params, task.axes)

        lora = Lora(config.lora.rank, config.lora.alpha, config.lora.targets)
        if lora.rank and not config.init_from:
            log.warning("lora.rank is set without init_from: random weights stay frozen.")
        adapter = Adapter(params, config.train.freeze, lora, _untrained(task))
        trained = jax.eval_shape(
            lambda x: adapter.trained(adapter.start(x, jax.random.key(0))), params
        )
        if adapter.frozen:
            log.info("Only %s parameters train", f"{optax.tree.size(trained):,}")

        self.rate = learning_rate(config, steps)
        optimizer = optimizers.optimizer(optimizer_options(config), self.rate, task.heads, trained)
        optimizer = controls.added_to(
            optimizer, trained, config.optimizer.layer_decay, config.train.ema
        )
        keys, precision = config.train, _matmul_precision(task, mesh)
        options = StepOptions(config.seed, keys.microbatches, config.optimizer.clip_norm, precision)
        stacks = _stacks_to_scan(task, params, mesh)
        super().__init__(task.loss, optimizer, params, mesh, task.axes, adapter, options, stacks)

    def initial_state(self) -> State:
        return self.start(parameters.create(self.task, self.mesh))

    def metrics(self, state: State, sums: Sums) -> Sums:
        metrics = super().metrics(state, sums)
        more = {"loss": metrics["loss"], "learning_rate": self.rate(state.step)}
        return metrics | self.task.means(sums) | more
