"""Each name inside accelerate and torch that samplers lean on, so that an upgrade which moves one says so."""

from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch.utils.data import DataLoader

from fastbatch.samplers import upstream


class Watching:
    batch_size = 2

    def __iter__(self):
        self.sharding = upstream.sharding_of_caller()
        return iter([])

    def set_epoch(self, epoch):
        self.is_prepared = upstream.is_called_by_prepared_loader()


def test_the_shard_that_iterates_over_a_sampler_is_seen():
    sampler = Watching()
    list(sampler)
    assert sampler.sharding == (1, False)
    for split_batches in (False, True):
        list(iter(BatchSamplerShard(sampler, 2, split_batches=split_batches)))
        assert sampler.sharding == (2, split_batches)


def test_the_prepared_loader_that_sets_an_epoch_is_seen():
    sampler = Watching()
    sampler.set_epoch(1)
    assert not sampler.is_prepared
    DataLoaderShard([0], batch_sampler=sampler).set_epoch(1)
    assert sampler.is_prepared


def test_a_dataloaders_pass_says_what_it_has_handed_out_also_when_it_is_gone():
    class Counted:
        def __iter__(self):
            self.loader = upstream.calling_pass(self)
            return iter([[0]] * 9)

    for kind in (DataLoader, DataLoaderShard):
        batches = iter(kind([0], batch_sampler=(sampler := Counted()), num_workers=1, in_order=False))
        next(batches), next(batches)
        del batches
        assert (sampler.loader.handed_out(), sampler.loader.is_in_order) == (2, False)
