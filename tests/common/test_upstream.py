from torch import distributed

from fastbatch.common import peers, upstream


def test_the_first_value_in_the_groups_store_stands():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert not upstream.group_store().check(["key"])
        assert [peers.first_said("key", [1]), peers.first_said("key", [2])] == [[1]] * 2
        before = upstream.collectives_so_far()
        distributed.barrier()
        assert upstream.collectives_so_far() > before
    finally:
        distributed.destroy_process_group()
