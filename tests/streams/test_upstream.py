"""Each private name of torch and `datasets` that streams lean on, so that an upgrade which moves one says so."""

import datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, get_worker_info

from fastbatch.streams import upstream


def streaming():
    return datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=9)


def test_datasets_keeps_its_split_in_distributed():
    assert upstream.split_of(streaming()) is None
    assert upstream.split_of(split_dataset_by_node(streaming(), 1, 2)) == (1, 2)


def test_datasets_keeps_its_epoch_in_epoch():
    dataset, told = streaming(), streaming()
    told.set_epoch(2)
    assert list(upstream.later_by(dataset, 2)) == list(told) != list(dataset)


def seen_with_and_without_hiding(_):
    with upstream.worker_hidden():
        hidden = get_worker_info()
    return get_worker_info().id, hidden


def test_torch_keeps_the_worker_in_worker_info():
    assert list(DataLoader([0], num_workers=1, collate_fn=seen_with_and_without_hiding)) == [(0, None)]


def test_datasets_names_its_steps_and_keeps_their_buffers_and_generators():
    plain = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4)
    for own in (plain, streaming(), plain.map(dict), plain.filter(bool), plain.select_columns("n")):
        assert upstream.can_be_read_by_shard(own)
    for own in (plain.skip(1), plain.take(9), plain.map(lambda row, _: row, with_indices=True)):
        assert not upstream.can_be_read_by_shard(own)
    assert upstream.has_exact_state(plain) and not upstream.has_exact_state(streaming())
    assert all(map(upstream.picks_rows_by_place, (streaming().skip(1), streaming().take(9))))
    assert not upstream.picks_rows_by_place(plain.take(9))
    assert upstream.generators_in(streaming()) and not upstream.generators_in(plain)
    assert upstream.has_stored_tables(plain)
    assert not any(map(upstream.has_stored_tables, (plain.map(dict), plain.filter(bool), plain.with_format("torch"))))
