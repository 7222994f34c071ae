from fastbatch._core.arguments import Int32s, Int64s

MAX_PARTS: int

class Widths:
    def __init__(self, values: Int32s) -> None: ...
    def split_steps(
        self,
        indices: Int64s,
        step_offsets: Int64s,
        fewest: Int64s,
        most: Int64s,
        pass_cost: int,
        ranks: int,
        batch_size: int,
    ) -> Int64s: ...

class Lineup:
    def __init__(self, widths: Widths, order: Int32s) -> None: ...
    def tile(self, first: int, max_rows: int, max_tokens: int, key: int) -> None: ...
    def cut(self, max_rows: int, max_tokens: int, full: bool) -> Int64s: ...
    def widest(self, offsets: Int64s) -> Int32s: ...

class Pools:
    groups: int
    added: int
    def __init__(self, widest: Widths, offsets: Int64s, max_tokens: int, price: float, key: int) -> None: ...
    def stir(self, order: Int32s, pinned: int, key: int) -> None: ...
