"""The kernels that choose a row's mates, in plain Python. `widths` has a tuple of parts for each row."""

import itertools
import math

from references import below, draws, shuffled, subkey


def widest(widths, rows):
    return [max(part) for part in zip(*(widths[row] for row in rows), strict=True)]


def cost(widths, rows):
    return len(rows) * sum(widest(widths, rows))


def tiled(widths, order, max_rows, max_tokens, key):
    stream, parts = draws(key), len(widths[0])
    rises = [False] * parts

    def is_too_wide(strip, run, part, allowed):
        rows, later = strip + run, parts - 1 - part
        lows, highs = (list(map(end, zip(*(widths[row] for row in rows), strict=True))) for end in (min, max))
        typical = sum((low + high) // 2 for low, high in zip(lows, highs, strict=True))
        batch = max(min(max_rows, max_tokens // max(typical, 1)), 2)
        ranges, padding = (
            sum(highs[part + 1 :]) - sum(lows[part + 1 :]),
            sum(highs[part] - widths[r][part] for r in rows),
        )
        if len(strip) < batch or not ranges:
            return len(strip) >= batch
        return math.prod([2 * padding * later / (len(rows) * ranges)] * later, start=len(rows) / batch) > allowed

    def tile(rows, part):
        runs = [list(run) for _, run in itertools.groupby(rows, lambda row: widths[row][part])]
        while runs:
            strip, allowed = runs.pop(0), 1 + below(stream, 1024) / 512
            while runs and not is_too_wide(strip, runs[0], part, allowed):
                strip += runs.pop(0)
            strip.sort(key=lambda row: widths[row][part + 1], reverse=not rises[part + 1])
            rises[part + 1] ^= True
            yield from tile(strip, part + 1) if part + 2 < parts else strip

    return list(tile(order, 0))


def greedy_batches(widths, order, max_rows, max_tokens):
    batches = []
    for row in order:
        grown = [*batches[-1], row] if batches else []
        if grown and len(grown) <= max_rows and max(cost(widths, grown), len(grown)) <= max_tokens:
            batches[-1] = grown
        else:
            batches.append([row])
    return batches


def alike_sizes(falling, max_rows, max_tokens, alike):
    """A batch keeps the size of those before it while they are few, and it has little more room."""
    sizes, size, kept = [], 0, 0
    while sum(sizes) < len(falling):
        room = min(max_rows, max_tokens // max(falling[sum(sizes)], 1))
        if room != size and (kept >= alike or room - size > room // (6 if kept < 4 else 20)):
            size, kept = room, 0
        sizes.append(min(max(size, 1), len(falling) - sum(sizes)))
        kept += 1
    return sizes


def pools(widths, sizes, max_tokens, price, key):
    """Of batches with these widths and sizes: each group's batches, and the padding that it may add."""
    stream, found, first = draws(key), [], 0
    while first < len(sizes):
        luck, end, added = 0.5 + below(stream, 1024) / 1024, first + 1, 0
        while end < len(sizes) and sizes[end] == sizes[first]:
            joined = range(first, end + 1)
            more = sizes[first] * (cost(widths, joined) - sum(sum(widths[batch]) for batch in joined))
            is_dear = more > added and (end - first >= luck * 16 or more > luck * price)
            if is_dear or sizes[first] * sum(widest(widths, joined)) > max_tokens:
                break
            end, added = end + 1, more
        found.append((range(first, end), added))
        first = end
    return found


def stirred(batches, pinned, key):
    """One pool. Its pinned rows step to the front, so the others are shuffled in the order that this leaves."""
    size, rows = len(batches[0]), list(itertools.chain(*batches))
    kept = min(pinned, size)
    moves = list(enumerate(batch * size + i for batch in range(len(batches)) for i in range(kept)))
    for a, b in moves:
        rows[a], rows[b] = rows[b], rows[a]
    rows[len(moves) :] = shuffled(rows[len(moves) :], subkey(key, 0), quick=True)
    for a, b in reversed(moves):
        rows[a], rows[b] = rows[b], rows[a]
    return rows


def cheapest_halving(widths, max_cost):
    """By trying every cut of the rows sorted by each part. None if no cut is within the cost."""
    rows, costs = range(len(widths)), []
    for part, cut in itertools.product(range(len(widths[0])), rows[1:]):
        order = sorted(rows, key=lambda row: (widths[row][part], row), reverse=True)
        costs.append((cost(widths, order[:cut]), cost(widths, order[cut:])))
    return min((sum(own) for own in costs if max(own) <= max_cost), default=None)


def filled_pack(rows, lengths, spare, room, enough):
    """Takes a pack from the front of `rows`: as many as fit, and then trades for later ones that leave less room."""
    end = 0
    while end < spare and lengths[rows[end]] <= room:
        room, end = room - lengths[rows[end]], end + 1
    coming = end
    while room > enough and coming < min(len(rows), end + 1024):
        length = lengths[rows[coming]]
        gain, place = max(
            (
                (length - lengths[rows[i]], -i)
                for i in range(max(end - 16, 0), end)
                if length - lengths[rows[i]] <= room
            ),
            default=(0, 0),
        )
        if length <= room and end < spare:
            rows[end], rows[coming], room, end = rows[coming], rows[end], room - length, end + 1
        elif gain > 0 and (room - gain <= enough or coming - end >= min(len(rows) - end, 1024) // 2):
            rows[-place], rows[coming], room = rows[coming], rows[-place], room - gain
        coming += 1
    return rows[:end], rows[end:]


def refilled_at_first_try(packs, lengths, capacity, key):
    """None where a pack leaves more room than all may have together, and the kernel shuffles again."""
    # The kernel draws no place for the first row, so its stream is one draw behind.
    rows, found = shuffled(itertools.chain(*packs), key - 0x9E3779B97F4A7C15), []
    for left in range(len(packs), 1, -1):
        slack = left * capacity - sum(lengths[row] for row in rows)
        pack, rows = filled_pack(rows, lengths, len(rows) - left + 1, capacity, slack // left)
        if sum(lengths[row] for row in rows) > (left - 1) * capacity:
            return None
        found.append(pack)
    return [*found, rows]
