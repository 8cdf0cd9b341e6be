"""Stores, the rows cut from them, and the order in which rows come."""

import itertools
import struct
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.errors import UserError
from flaxmodels.io.reading import RangedFile
from flaxmodels.train.data import rows as rows_module
from flaxmodels.train.data.rows import Rows
from flaxmodels.train.data.store import MegatronStore
from flaxmodels.train.data.stream import Corpus
from tests.train.tiny import pieces_of, rows_of, store_of


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    shards=st.lists(st.lists(st.integers(1, 25), max_size=30), min_size=1, max_size=3),
    length=st.integers(2, 20),
    has_bos=st.booleans(),
)
def test_rows_hold_every_token_once_and_no_piece_spans_documents(
    tmp_path_factory, shards, length, has_bos
):
    folder, ids = tmp_path_factory.mktemp("stores"), itertools.count(1)
    shards = [[list(itertools.islice(ids, size)) for size in sizes] for sizes in shards]
    stores = [
        store_of(folder / str(n), [[0] * has_bos + each for each in shard], 70_000 if n else 9000)
        for n, shard in enumerate(shards)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "_SEARCH_BLOCK", 3)
        rows = Rows(stores, length, 0, 9000)
        rows = [rows[index] for index in range(len(rows))]

    owner = {token: n for n, each in enumerate(itertools.chain(*shards)) for token in each}
    pieces = [piece for row in rows for piece in pieces_of(row)]
    assert [token for piece in pieces for token in piece[1:]] == list(owner)
    assert all(piece[0] == 0 and len({owner[t] for t in piece[1:]}) <= 1 for piece in pieces)
    assert all(row.segment_ids[:-1].all() for row in rows[:-1])
    for row in rows:
        owners = [owner[piece[1]] for piece in pieces_of(row) if piece[1:]]
        assert len(owners) == len(set(owners))


def test_a_row_takes_few_reads_however_uneven_the_documents(tmp_path, monkeypatch):
    sizes = [1] * 60_000 + [500_000] + [3] * 40_000
    rows = rows_of(tmp_path / "s", ([0] + [7] * size for size in sizes), 512)
    reads, read = [], RangedFile.read
    monkeypatch.setattr(RangedFile, "read", lambda *args: reads.append(args[2]) or read(*args))
    for index in range(0, len(rows), 31):
        reads.clear()
        assert rows[index].segment_ids[:2].all()
        assert len(reads) <= 16 and max(reads) < 20_000


def test_a_megatron_store_of_sentences_is_read_by_document(tmp_path):
    (tmp_path / "s.bin").write_bytes(np.arange(1, 8, dtype="<i4").tobytes())
    index = struct.pack("<9sQBQQ3i3q3q", b"MMIDIDX", 1, 4, 3, 3, 2, 3, 2, 0, 8, 20, 0, 2, 3)
    (tmp_path / "s.idx").write_bytes(index)
    row = Rows([MegatronStore(str(tmp_path / "s"))], 16, 0, 10)[0]
    assert pieces_of(row) == [[0, 1, 2, 3, 4, 5], [0, 6, 7]]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], "does not match its index"),
        (".idx", lambda data: data[:-9], "does not match its index"),
        (".idx", lambda data: data[:5], "is cut short"),
        (".idx", lambda data: b"x" + data[1:], "not a Megatron index"),
        (".bin", lambda data: data[:-2] + b"\xff\xff", "another tokenizer made it"),
    ],
)
def test_a_damaged_store_is_named(tmp_path, suffix, change, message):
    store_of(tmp_path / "s", [[0, 1, 2], [0, 3]])
    path = tmp_path / f"s{suffix}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=rf"s\.(bin|idx) .*{message}"):
        Rows([MegatronStore(str(tmp_path / "s"))], 16, 0, 10)[0]


def numbered(stem, numbers):
    """One row for each number."""
    return rows_of(stem, ([0, number] for number in numbers), 3)


def drawn(rows, indices):
    return [int(rows[index].input_ids[1]) for index in indices]


def test_each_epoch_is_a_new_order_of_all_rows_but_the_held_out(tmp_path):
    rows = numbered(tmp_path / "s", range(1, 65))
    corpus = Corpus([(rows, 1)], seed=3, holdout=0.1)
    held_out = drawn(corpus.held_out, range(len(corpus.held_out)))
    assert sorted(held_out) == [10, 20, 30, 40, 50, 60] and corpus.rows_per_epoch == 58
    epochs = [drawn(corpus, range(58 * n, 58 * (n + 1))) for n in (0, 1, 10**9)]
    epochs.append(drawn(Corpus([(rows, 1)], seed=4, holdout=0.1), range(58)))
    assert all(sorted(epoch + held_out) == list(range(1, 65)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


def test_the_order_of_stored_runs_never_changes(tmp_path):
    """A run that resumes under a later release, or a later grain, must meet the same rows."""
    sources = [(numbered(tmp_path / str(n), range(n, n + 50)), n) for n in (100, 300)]
    assert drawn(Corpus(sources, seed=1), range(10**6, 10**6 + 8)) == [
        300,
        100,
        335,
        318,
        337,
        146,
        303,
        328,
    ]


def test_a_mixture_follows_its_weights_at_every_mask_ratio(tmp_path):
    large, small = numbered(tmp_path / "a", [1] * 9000), numbered(tmp_path / "b", [2] * 700)
    sources = drawn(Corpus([(large, 4), (small, 1)], seed=0), range(6400))
    assert Counter(sources) == {1: 5120, 2: 1280}
    assert sources[4::5].count(2) / 1280 == pytest.approx(0.2, abs=0.08)


def test_the_unigram_loss_is_that_of_smoothed_training_counts(tmp_path):
    training, held_out = numbered(tmp_path / "a", [1, 1, 1, 2]), numbered(tmp_path / "b", [1, 3])
    loss = Corpus([(training, 1)], 0, held_out).unigram_loss(2, vocab_size=4, special=[0])
    assert loss == pytest.approx(-(np.log(4 / 7) + np.log(1 / 7)) / 2)
