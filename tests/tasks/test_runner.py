import threading

import jax
import numpy as np
import pytest
from support import mesh

from t5x_lite.errors import Interrupted
from t5x_lite.tasks.runner import Runner

BATCHES = [np.full((2, 1 + at % 3), at, np.float32) for at in range(30)]


def through(callback):
    """A function for the runner that calls Python while it runs."""
    return lambda params, x: jax.pure_callback(callback, jax.typeof(x), x)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("count", [0, 1, 2, 30])
def test_map_keeps_the_order_and_traces_each_shape_once(devices, count):
    runner, traced = Runner(mesh(devices), 2), []

    def affine(scale, x, shift):
        traced.append(x.shape)
        return scale * x + shift

    for _ in range(2):
        found = runner.map(affine, np.float32(2), iter(BATCHES[:count]), 5)
        assert [x.tolist() for x in found] == [(2 * x + 5).tolist() for x in BATCHES[:count]]
    assert len(traced) == min(count, 3)


def test_a_cpu_runs_two_batches_at_once():
    both = threading.Barrier(2, timeout=60)

    def meet(x):
        return np.full(x.shape, both.wait(), np.float32)

    found = Runner(mesh(), 2).map(through(meet), None, BATCHES[:1] * 2)
    assert sorted(x[0, 0] for x in found) == [0, 1]


def test_a_stop_leaves_the_other_batches_unrun_and_no_thread_behind():
    ran, threads = [], set(threading.enumerate())

    def note(x):
        ran.append(x)
        return x

    def poll():
        if ran:
            raise Interrupted("Stopped.")

    with pytest.raises(Interrupted):
        list(Runner(mesh(), 2, poll).map(through(note), None, BATCHES))
    assert 0 < len(ran) < len(BATCHES) / 2
    assert set(threading.enumerate()) <= threads


def test_a_batchs_error_reaches_the_caller():
    def fail(x):
        if np.asarray(x)[0, 0] == 3:
            raise ValueError("the fourth batch")
        return x

    with pytest.raises(Exception, match="the fourth batch"):
        list(Runner(mesh(), 2).map(through(fail), None, BATCHES))
