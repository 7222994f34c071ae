from torch import distributed

from fastbatch.training.upstream import first_value


def test_the_groups_store_keeps_the_first_value():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert [first_value("key", value) for value in "ab"] == ["a", "a"]
    finally:
        distributed.destroy_process_group()
