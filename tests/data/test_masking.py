import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5x_lite.data.batches import FixedRows
from t5x_lite.data.masking import Masker
from t5x_lite.data.packing import Layout, Rows, pack, unpacked
from t5x_lite.data.store import Ragged

PAD, UNK, CLS, SEP, MASK = SPECIALS = range(5)
SIZE, LENGTH = 2000, 128
CONTINUES = np.arange(SIZE) >= 1500


def corpus(count, shortest=10, longest=90, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest + 1, count)
    field = Ragged.of(rng.integers(5, SIZE, lengths.sum(), np.int32), lengths)
    field.values[rng.random(lengths.sum()) < 0.01] = UNK
    field.values[field.starts], field.values[field.starts + lengths - 1] = CLS, SEP
    return field, pack(lengths[:, None], np.arange(count), LENGTH, LENGTH)


def mask(field, rows, whole_word=False, slots=32, rate=0.15):
    """The rows before masking, the masker's arrays, and which places are to be predicted."""
    layout = Layout(field, rows, LENGTH)
    masked = Masker(rate, slots, MASK, SPECIALS, SIZE, CONTINUES if whole_word else None)(
        layout, rows
    )
    row, slot = np.nonzero(masked["masked_weights"])
    chosen = np.zeros(layout.shape, bool)
    chosen[row, masked["masked_columns"][row, slot]] = True
    clean = layout.arrays()
    assert (clean["tokens"][chosen] == masked["masked_ids"][row, slot]).all()
    assert (clean["tokens"] == masked["tokens"])[~chosen].all()
    assert not np.isin(clean["tokens"][chosen], SPECIALS).any()
    return clean, masked, chosen


@pytest.fixture(scope="module")
def million():
    return corpus(22_000)


@pytest.mark.parametrize("whole_word", [False, True])
def test_berts_shares_hold_over_a_million_tokens(million, whole_word):
    clean, masked, chosen = mask(*million, whole_word)
    ordinary = clean["tokens"] > MASK
    assert ordinary.sum() > 10**6
    before, after = clean["tokens"][chosen], masked["tokens"][chosen]
    replaced = (after != MASK) & (after != before)
    shares = [chosen.sum() / ordinary.sum(), np.mean(after == MASK), replaced.mean()]
    assert shares == pytest.approx([0.15, 0.8, 0.1], abs=0.004)
    assert after[replaced].min() == MASK + 1 and after[replaced].max() == SIZE - 1
    for place in (1, 5, 40):  # No place is favoured.
        assert chosen[ordinary & (clean["positions"] == place)].mean() == pytest.approx(
            0.15, abs=0.015
        )
    inside = CONTINUES[clean["tokens"][:, 1:]] & ordinary[:, :-1]
    assert (chosen[:, 1:] == chosen[:, :-1])[inside].all() == whole_word


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.integers(0, 999),
    st.integers(2, 40),
    st.booleans(),
    st.floats(0.001, 0.99),
    st.integers(1, 20),
)
def test_each_example_has_a_mask_and_overflow_is_counted(seed, longest, whole_word, rate, slots):
    field, rows = corpus(50, 2, longest, seed)
    rows = rows.padded(len(rows) + 1)
    clean, _, wanted = mask(field, rows, whole_word, LENGTH, rate)
    example = np.arange(len(rows))[:, None] * LENGTH + clean["segments"]
    assert set(example[wanted]) == set(example[clean["tokens"] > MASK])
    _, masked, chosen = mask(field, rows, whole_word, slots, rate)
    assert (chosen <= wanted).all()
    assert (chosen.sum(1) == np.minimum(wanted.sum(1), slots)).all()
    assert (masked["overflow"] == wanted.sum(1) - chosen.sum(1)).all()


def by_example(field, rows):
    """Whether each token of the store is chosen, whichever row it is in."""
    layout, chosen = Layout(field, rows, LENGTH), mask(field, rows)[2]
    return chosen[layout.row, layout.column][np.argsort(layout.offset)]


def test_masks_are_fresh_each_epoch_and_seed():
    field, plan = corpus(1000)
    first, *others = (
        by_example(field, FixedRows(plan, len(plan), seed).rows(epoch))
        for seed, epoch in [(0, 0), (0, 1), (0, 2), (1, 0)]
    )
    for other in [*others, by_example(field, plan)]:
        assert other[first].mean() == pytest.approx(0.15, abs=0.02)


def test_evaluation_masks_do_not_depend_on_packing_or_order():
    field, plan = corpus(300)
    assert (by_example(field, plan) == by_example(field, unpacked(np.arange(300)[::-1]))).all()


@pytest.mark.parametrize("hosts", [2, 8])
@pytest.mark.parametrize("whole_word", [False, True])
def test_hosts_that_build_their_own_rows_build_the_same_batch(hosts, whole_word):
    field, plan = corpus(50)
    rows = FixedRows(plan, 32, 3).rows(5)  # It spans two epochs.
    _, whole, _ = mask(field, rows, whole_word, slots=16)
    shares = [rows.take(np.arange(host, 32, hosts)) for host in range(hosts)]
    for host, share in enumerate(shares):
        for name, array in mask(field, share, whole_word, slots=16)[1].items():
            assert (array == whole[name][host::hosts]).all()


def test_a_batch_of_padding_has_nothing_to_predict():
    _, _, chosen = mask(corpus(1)[0], Rows(np.zeros(0, int), np.zeros(4, int)), True)
    assert not chosen.any()
