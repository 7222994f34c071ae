import inspect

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


def test_torch_gathers_by_these_methods_of_a_group():
    source = inspect.getsource(distributed.distributed_c10d)
    called = [name for name in upstream.GATHERS if f"group.{name}(" in source]
    assert (
        len(called) == 2 and called[0] == upstream.GATHERS[0] and set(called) <= vars(distributed.ProcessGroup).keys()
    )
