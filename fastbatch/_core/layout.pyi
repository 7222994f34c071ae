from fastbatch._core.arguments import Array, Int64s

KEEP_NONE: int
KEEP_FIRST: int
KEEP_LEFT: int

def lay_out(
    mask: Array, lead: int, keeps_next: bool, costs: tuple[float, float, float], with_slots: bool = True
) -> tuple[list[tuple[int, int, int, int]], Int64s, list[int]] | None: ...
def sort_prefixes(values: Array, offsets: Array) -> tuple[Int64s, Int64s]: ...
def prefix_tree(mask: Array, values: Array) -> tuple[Int64s, list[int]] | None: ...
