"""What each kernel computes, in plain Python."""

import itertools
import math

from hypothesis import HealthCheck, settings

quick = settings(
    max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
WORD = 2**64


def scramble(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def draws(state):
    while True:
        state = (state + 0x9E3779B97F4A7C15) % WORD
        yield scramble(state)


def below(stream, bound):
    return next(stream) * bound >> 64


def subkey(key, word):
    return scramble(next(draws(key)) ^ word)


def shuffled(values, key, quick=False):
    """`quick` takes each pair of places from the halves of one draw."""
    values, out, stream = list(values), [], draws(key)
    words = itertools.islice(stream, len(values) // 2 if quick else 0)
    halves = (half << 32 for word in words for half in divmod(word, 2**32))
    for value, word in zip(values, itertools.chain(halves, stream), strict=False):
        out.append(value)
        place = word * len(out) >> 64
        out[-1], out[place] = out[place], out[-1]
    return out


def permuted(index, size, key):
    half = max(2, math.ceil((size - 1).bit_length() / 2))
    while True:
        high, low = divmod(index, 2**half)
        for word in itertools.islice(draws(key), 8):
            high, low = low, (high + scramble(word ^ low)) % 2**half
        index = high << half | low
        if index < size:
            return index


def sorted_rows(lengths):
    return sorted(range(len(lengths)), key=lambda row: -lengths[row])


def budget_sizes(falling, max_rows, max_tokens):
    batches = []
    for length in falling:
        if batches and len(batches[-1]) < max_rows and (len(batches[-1]) + 1) * max(batches[-1][0], 1) <= max_tokens:
            batches[-1].append(length)
        else:
            batches.append([length])
    return [len(batch) for batch in batches]


def blurred(widths, batches, max_tokens, key):
    batches, stream = [list(batch) for batch in batches], draws(key)
    for before, after in itertools.pairwise(batches):
        i, j = -1 - below(stream, min(len(before), 4)), below(stream, min(len(after), 4))
        a, b = widths[before[i]], widths[after[j]]
        if 0 < abs(a - b) * 16 <= a and max(a * len(after), b * len(before)) <= max_tokens:
            before[i], after[j] = after[j], before[i]
            for batch in (before, after):
                for k in range(min(len(batch), 4)):
                    if widths[batch[k]] > widths[batch[0]]:
                        batch[0], batch[k] = batch[k], batch[0]
    return batches


def cheapest_split(lengths, parts, batch_size):
    """By trying every way to put the rows into non-empty batches."""
    best = math.inf
    for choice in itertools.product(range(parts), repeat=len(lengths)):
        batches = [[n for n, part in zip(lengths, choice, strict=True) if part == p] for p in range(parts)]
        if all(batches):
            costs = [len(batch) * max(batch) for batch in batches]
            best = min(best, sum(costs)) if max(costs) <= batch_size * max(lengths) else best
    return best


def cheapest_sorted_split(lengths, parts, batch_size):
    """By the plain quadratic recurrence over sorted lengths."""
    falling, best = sorted(lengths, reverse=True), {0: 0}
    for _ in range(parts):
        reached = {}
        for (i, cost), j in itertools.product(best.items(), range(len(falling) + 1)):
            if i < j and (j - i) * falling[i] <= batch_size * falling[0]:
                reached[j] = min(reached.get(j, math.inf), cost + (j - i) * falling[i])
        best = reached
    return best[len(falling)]


def balanced(lengths, batches):
    """The longest row left goes to the lightest batch that has room."""
    dealt = [[] for _ in batches]
    for row in sorted(itertools.chain(*batches), key=lambda row: (-lengths[row], -row)):
        with_room = (own for own, batch in zip(dealt, batches, strict=True) if len(own) < len(batch))
        min(with_room, key=lambda own: sum(lengths[i] for i in own)).append(row)
    return dealt


def kept_columns(flags, lead, keeps_next):
    """The columns of a masked row that go into the line. `lead` is "none", "first" or "left"."""
    real = [column for column, flag in enumerate(flags) if flag]
    before = {"none": [], "first": [0][: real[0]], "left": range(real[0])}[lead]
    return [*before, *range(real[0], min(real[-1] + 1 + keeps_next, len(flags)))]


def place_taken(place, kept):
    """The place of the line whose output a place gets: the last one of its row up to it, or else the first."""
    return max((other for other in kept if other <= place), default=kept[0])


def groups_cost(shapes, costs):
    return sum(costs[0] + rows * width * (costs[1] + costs[2] * width) for rows, width in shapes)


def cheapest_groups(lengths, costs):
    """By trying every way to cut the sorted rows."""
    falling = sorted(lengths, reverse=True)
    cuts = itertools.chain(*(itertools.combinations(range(1, len(falling)), n) for n in range(len(falling))))
    bounds = (itertools.pairwise([0, *own, len(falling)]) for own in cuts)
    return min(groups_cost([(end - start, falling[start]) for start, end in own], costs) for own in bounds)


def best_fit_packs(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((capacity if room is None else room) - length)
    return len(rooms)


def least_slack_packs(lengths, capacity):
    left, packs = sorted(lengths, reverse=True), 0
    while left:
        fills = {left[0]: [left[0]]}
        for length in left[1:]:
            fills = {
                total + length: [*rows, length] for total, rows in fills.items() if total + length <= capacity
            } | fills
        for length in fills[max(fills)]:
            left.remove(length)
        packs += 1
    return packs


def fewest_packs(lengths, capacity):
    """By trying each row in each pack."""

    def search(rows, loads):
        if not rows:
            return len(loads)
        choices = [
            (*loads[:i], load + rows[0], *loads[i + 1 :]) for i, load in enumerate(loads) if load + rows[0] <= capacity
        ]
        return min(search(rows[1:], choice) for choice in [*choices, (*loads, rows[0])])

    return search(lengths, ())


def mixed(counts, position):
    """The source at a position, and how often it was drawn before."""
    if len(counts) == 1:
        return 0, position
    half = len(counts) // 2
    before, through = ((p * sum(counts[:half]) + sum(counts) // 2) // sum(counts) for p in (position, position + 1))
    if through > before:
        return mixed(counts[:half], before)
    source, drawn = mixed(counts[half:], position - before)
    return half + source, drawn


def padded(rows, width, pad, left=False):
    return [[pad] * (width - len(row)) + list(row) if left else list(row) + [pad] * (width - len(row)) for row in rows]


def masked(rows, traits, mask_id, select, replace, randomize, key):
    """Traits are 1 for a special token, 2 for one that continues a word, and 4 for one that can be continued."""
    stream, ids, labels = draws(key), [], []
    for row in rows:
        in_word = False
        for token in row:
            special = traits[token] & 1
            if not special and not (in_word and traits[token] & 2):
                fate = (next(stream) >> 11) / 2**53
            in_word = not special and traits[token] & 4
            chosen = not special and fate < select
            labels.append(token if chosen else -100)
            if chosen and fate < select * (replace + randomize):
                token = mask_id if fate < select * replace else below(stream, len(traits))
            ids.append(token)
    return ids, labels


def prefixes_of(row):
    return [tuple(row[: end + 1]) for end in range(len(row))]


def distinct_prefixes(rows):
    return len({prefix for row in rows for prefix in prefixes_of(row)})


def prefix_tree(rows):
    """For each row that is the first to have some prefix, in sorted order: its number, and those prefixes."""
    seen, branches = set(), []
    for number in sorted(range(len(rows)), key=rows.__getitem__):
        if new := [prefix for prefix in prefixes_of(rows[number]) if prefix not in seen]:
            branches.append((number, new))
            seen.update(new)
    return branches
