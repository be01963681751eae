import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5x_lite import config as configs
from t5x_lite.api.prepare import prepare
from t5x_lite.data.packing import Layout, pack
from t5x_lite.data.store import Store
from t5x_lite.errors import UserError


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    st.integers(0, 2**31),
    st.sampled_from([0, 1, 7, 900]),
    st.sampled_from([4, 31, 32, 33, 64]),
    st.integers(1, 3),
    st.sampled_from([1, 2, 5, 64]),
)
def test_rows_hold_every_example_once_whole_and_apart(seed, count, length, sides, most):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, length + 1, (count, sides))
    rows = pack(lengths, rng.permutation(count), length, most)
    assert sorted(rows.examples) == list(range(count))
    assert ((rows.sizes >= 1) & (rows.sizes <= most)).all()

    for side in lengths.T:
        examples = [rng.integers(1, 99, size).tolist() for size in side]
        field = Store.in_memory({"x": "int32"}, [{"x": x} for x in examples])["x"]
        arrays = Layout(field, rows.padded(len(rows) + 1), length).arrays()
        waiting = iter(rows.examples)
        for row, size in enumerate([*rows.sizes, 0]):
            held = [examples[next(waiting)] for _ in range(size)]
            expected = {
                "tokens": [token for x in held for token in x],
                "segments": [n for n, x in enumerate(held, 1) for _ in x],
                "positions": [at for x in held for at in range(len(x))],
            }
            for name, values in expected.items():
                assert arrays[name][row].tolist() == values + [0] * (length - len(values))


def test_examples_that_fit_exactly_leave_no_gap():
    lengths = np.array([[5, 3], [3, 5]] * 1000)
    assert len(pack(lengths, np.arange(2000), 8, 8)) == 1000


@pytest.mark.parametrize("most", [1, 8])
def test_an_example_longer_than_a_row_is_refused(most):
    with pytest.raises(UserError, match=r"9 tokens, but data.max_length is 8"):
        pack(np.array([[2], [9]]), np.arange(2), 8, most)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "least"), [(256, 97), (64, 92)])
def test_news_commentary_fills_its_rows(shared_data, length, least):
    changes = {"data.train": shared_data / "news_commentary/train", "data.max_length": length}
    report, _ = prepare(configs.load("wmt_base", changes | {"data.eval": "", "data.test": ""}))
    assert max(report["inputs: rows full %"], report["targets: rows full %"]) >= least
    dropped = sum(count for name, count in report.items() if name.startswith("dropped"))
    assert report["examples kept"] + dropped == 270_769
