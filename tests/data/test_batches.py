import numpy as np
import pytest

from t5x_lite.data.batches import FixedExamples, FixedRows, prefetch
from t5x_lite.data.packing import pack

LENGTHS = np.random.default_rng(0).integers(3, 25, (101, 1))
PLAN = pack(LENGTHS, np.arange(101), 32, 32)


def by_rows(count, seed=0):
    return FixedRows(PLAN, count, seed)


def by_examples(count, seed=0, multiple=1, most=4):
    return FixedExamples(LENGTHS, count, 32, most, multiple, seed)


def plain(rows):
    return [np.asarray(part).tolist() for part in (rows.examples, rows.sizes, rows.draws)]


@pytest.mark.parametrize("count", [1, 8, 200])
def test_rows_give_every_example_once_an_epoch_in_a_new_order(count):
    schedule = by_rows(count)
    steps = [schedule.rows(step) for step in range(int(3 * schedule.steps_per_epoch) + 1)]
    assert {len(rows) for rows in steps} == {count}
    epochs = np.concatenate([rows.examples for rows in steps])[:303].reshape(3, 101)
    assert (np.sort(epochs) == np.arange(101)).all()
    assert len(np.unique(epochs, axis=0)) == 3
    draws = np.concatenate([rows.draws for rows in steps])[: 3 * len(PLAN)].reshape(3, -1)
    assert (draws == draws[:, :1]).all()
    assert len({0, *draws[:, 0]}) == 4  # 0 is evaluation's.


def test_no_example_runs_an_epoch_ahead_of_another():
    schedule, seen = by_examples(16), np.zeros(101, int)
    for step in range(101):
        seen += np.bincount(schedule.rows(step).examples, minlength=101)
        assert np.ptp(seen) <= 1
    assert (seen == 16).all()


@pytest.mark.parametrize("multiple", [1, 4, 16])
def test_a_step_has_the_same_examples_however_it_is_packed(multiple):
    packed, unpacked = by_examples(16, multiple=multiple), by_examples(16, most=1)
    assert len(packed.row_counts) <= 3 and max(packed.row_counts) == 16
    assert all(count % multiple == 0 for count in packed.row_counts)
    for step in range(190, 230):
        rows = packed.rows(step)
        assert len(rows) in packed.row_counts
        assert sorted(rows.examples) == sorted(unpacked.rows(step).examples)
        assert np.bincount(rows.row, LENGTHS[rows.examples, 0]).max() <= 32


@pytest.mark.parametrize("make", [by_rows, by_examples])
def test_a_step_depends_on_the_seed_and_not_on_history(make):
    walked = make(8)
    history = [plain(walked.rows(step)) for step in range(60)]
    assert [plain(walked.rows(step)) for step in range(59, -1, -1)] == history[::-1]
    assert plain(make(8).rows(59)) == history[59] != plain(make(8, seed=1).rows(59))
    assert plain(make(8).rows(10**9)) == plain(walked.rows(10**9))


def test_prefetch_keeps_order_stays_near_and_passes_errors_on():
    made = []

    def make(step):
        made.append(step)
        return 1 / (step - 6)

    results = prefetch(make, range(100))
    assert [next(results) for _ in range(6)] == [1 / n for n in range(-6, 0)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert max(made) <= 8
    assert list(prefetch(str, range(3))) == ["0", "1", "2"]
