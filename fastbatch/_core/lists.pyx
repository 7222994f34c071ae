"""Reading rows that are Python objects."""

from collections.abc import Mapping

from cpython.mem cimport PyMem_Malloc
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS

from fastbatch._core.buffers cimport *
from fastbatch._core.cells cimport *

cdef extern from *:
    """
    /* Reads an int of one digit, which every token id is, without a call. */
    static inline int read_small_int(PyObject *item, int64_t *out) {
        if (!PyLong_CheckExact(item)) return 0;
    #if PY_VERSION_HEX >= 0x030C0000
        if (!PyUnstable_Long_IsCompact((PyLongObject *)item)) return 0;
        *out = PyUnstable_Long_CompactValue((PyLongObject *)item);
    #else
        Py_ssize_t sign = Py_SIZE(item);
        if (sign < -1 || sign > 1) return 0;
    #if PY_VERSION_HEX < 0x030B0000
        if (sign == 0) return *out = 0, 1; /* zero may have no digit to read */
    #endif
        *out = sign * (int64_t)((PyLongObject *)item)->ob_digit[0];
    #endif
        return 1;
    }

    /* Masks and type ids are long runs of one object, which need not be looked into. Returns how many were read. */
    static inline Py_ssize_t read_runs(PyObject **items, Py_ssize_t count, int64_t *out) {
        enum { BLOCK = 4, MOST_RUNS = 3 };
        Py_ssize_t i = 0;
        int64_t value;
        for (int runs = 0; runs < MOST_RUNS && i < count && read_small_int(items[i], &value); runs++) {
            uintptr_t same = (uintptr_t)items[i];
            for (; i + BLOCK <= count; i += BLOCK) {
                uintptr_t other = 0;
                for (int j = 0; j < BLOCK; j++) other |= (uintptr_t)items[i + j] ^ same;
                if (other) break;
                for (int j = 0; j < BLOCK; j++) out[i + j] = value;
            }
            for (; i < count && (uintptr_t)items[i] == same; i++) out[i] = value;
        }
        return i;
    }

    /* A dict, its entries and its values lie apart, and each leads to the next: ask for one level of all rows at a time. */
    static inline void prefetch_rows(PyObject **rows, Py_ssize_t count) {
    #ifdef __GNUC__
        PyObject *value;
        for (Py_ssize_t i = 0; i < count; i++) __builtin_prefetch(rows[i]);
        for (Py_ssize_t i = 0; i < count; i++)
            for (int line = 0; line < 3 && PyDict_CheckExact(rows[i]); line++)
                __builtin_prefetch((void *)((uintptr_t)((PyDictObject *)rows[i])->ma_keys + 64 * line));
        for (Py_ssize_t i = 0; i < count; i++)
            for (Py_ssize_t at = 0; PyDict_CheckExact(rows[i]) && PyDict_Next(rows[i], &at, NULL, &value);)
                __builtin_prefetch(value, 1);
    #endif
    }

    /* The list's pointers to its items, which `prefetch_items` will need. */
    static inline void prefetch_list(PyObject *row) {
    #ifdef __GNUC__
        if (!PyList_CheckExact(row)) return;
        Py_ssize_t count = Py_MIN(PyList_GET_SIZE(row), 64);
        for (Py_ssize_t i = 0; i < count; i += 8) __builtin_prefetch(&PyList_GET_ITEM(row, i));
        if (count) __builtin_prefetch(&PyList_GET_ITEM(row, count - 1)); /* The array need not start at a cache line. */
    #endif
    }

    /* A row's ints lie wherever Python put them: ask for the next rows' while this one is read. */
    static inline void prefetch_items(PyObject *row) {
    #ifdef __GNUC__
        if (!PyList_CheckExact(row)) return;
        Py_ssize_t count = Py_MIN(PyList_GET_SIZE(row), 64);
        if (count > 1 && PyList_GET_ITEM(row, 0) == PyList_GET_ITEM(row, 1)) return; /* a run */
        for (Py_ssize_t i = 0; i < count; i += 1 + (count > 32)) __builtin_prefetch(PyList_GET_ITEM(row, i));
    #endif
    }
    """
    void prefetch_items(PyObject *row) noexcept
    void prefetch_rows(PyObject **rows, Py_ssize_t count) noexcept
    void prefetch_list(PyObject *row) noexcept
    Py_ssize_t read_runs(PyObject **items, Py_ssize_t count, int64_t *out) noexcept
    bint read_small_int(PyObject *item, int64_t *out) noexcept

cdef int64_t MAX_LINES = 1 << 27
cdef Py_ssize_t PREFETCHED_ITEMS = 128

ctypedef union number:
    int64_t integer
    double real


cdef inline bint is_list(value) noexcept:
    return isinstance(value, (list, tuple))


cdef inline bint is_array(value):
    return isinstance(value, (ndarray, generic)) or is_tensor(value)


def transpose(rows, row_numbers=None):
    """A list of values for each key of the row dicts, which must all have the same keys."""
    cdef tuple given = tuple(rows)
    cdef Py_ssize_t i, count = len(given)
    cdef dict row, columns = {}
    cdef list names = [], lists = []
    cdef Py_ssize_t column, width = 0
    prefetch_rows(PySequence_Fast_ITEMS(given), count)
    for i in range(count):
        value = given[i]
        if type(value) is not dict:
            if not isinstance(value, Mapping):
                raise ValueError(
                    f"{place(None, row_numbers, i)} is {describe(value)}, not a dict of columns. "
                    "Give each row as a dict, such as {'input_ids': [...]}."
                )
            value = dict(value)
        row = <dict>value
        if i == 0:
            names = list(row)
            lists = [[None] * count for _ in names]
            width = len(names)
        try:
            if len(row) != width:
                raise KeyError
            for column in range(width):
                (<list>lists[column])[i] = row[names[column]]
        except KeyError:
            odd = next(name for name in (*names, *row) if (name in names) != (name in row))
            raise ValueError(
                f"{place(odd, row_numbers, i)}: the column is {'present' if odd in row else 'missing'}, unlike in "
                f"{place(None, row_numbers, 0)}. Give every row the same keys."
            ) from None
    for column in range(len(names)):
        columns[names[column]] = lists[column]
    return columns


cpdef int rank_of(values, int depth=0) except -2:
    """How many axes the first row that tells has: 0 for a number. -1 if it holds no numbers."""
    cdef int found = -1, inner
    if depth > 32:
        return -1
    for value in values:
        if isinstance(value, (int, float)):
            return 0
        if is_list(value):
            if not value:
                found = max(found, 1)
                continue
            inner = rank_of(value, depth + 1)
            if inner < 0:
                return -1
            if inner == 0 or not is_hollow(value):
                return inner + 1
            found = max(found, inner + 1)
        elif is_array(value):
            return value.ndim if is_tensor(value) or is_supported(value.dtype) else -1
        elif value is not None:
            return -1
    return found


cdef bint is_hollow(values):
    for value in values:
        if not is_list(value) or len(value):
            return False
    return True


cdef str describe(value):
    if value is None:
        return "null"
    text = repr(value[:40] if isinstance(value, (str, bytes)) else value)
    return f"{'text' if isinstance(value, str) else type(value).__name__} ({text[:40]})"


cdef int read_number(item, number *out, Cells cells, Py_ssize_t line) except -1:
    """Returns FB_BOOL, FB_I64 or FB_F64. This may run any Python code."""
    if not isinstance(item, (int, float)) and is_array(item) and item.ndim == 0 and not getattr(item, "mask", False):
        item = item.item()
    if isinstance(item, float):
        out.real = item
        return FB_F64
    if not isinstance(item, int):
        remedy = "Fill or filter such rows" if item is None else "Tokenize text, and nest every row equally deep"
        raise ValueError(f"{cells.place(line)}: found {describe(item)} where a number belongs. {remedy}.")
    try:
        out.integer = item
    except OverflowError:
        raise ValueError(f"{cells.place(line)}: {problem(FB_OVERFLOW)}.") from None
    return FB_BOOL if isinstance(item, bool) else FB_I64


cdef Py_ssize_t read_list(items, number *out, Cells cells, Py_ssize_t line) except -1:
    """Reads a list into the room that its span has. Returns how many of its items were bools."""
    cdef Py_ssize_t j, i = 0, bools = 0, length = cells.spans[line].length
    cdef PyObject **item
    cdef bint real = False
    cdef int found
    while True:
        # Checked again after each item that could have run Python code.
        if PySequence_Fast_GET_SIZE(items) != length:
            raise ValueError(f"{cells.place(line)}: the list changed while it was read. Pass a copy.")
        item = PySequence_Fast_ITEMS(items)
        if not real:
            i += read_runs(item + i, length - i, <int64_t *>(out + i)) if i < length else 0
            while i < length and read_small_int(item[i], &out[i].integer):
                i += 1
        if i == length:
            break
        found = read_number(<object>item[i], &out[i], cells, line)
        bools += found == FB_BOOL
        if found == FB_F64 and not real:
            real = True
            for j in range(i):
                out[j].real = <double>out[j].integer
        elif found != FB_F64 and real:
            out[i].real = <double>out[i].integer
        i += 1
    cells.spans[line] = fb_span(out, length, FB_F64 if real else FB_I64)
    return bools


cdef number *room_for(Cells cells, Py_ssize_t count) except NULL:
    if <double>count * sizeof(number) > MEMORY_BYTES:
        raise too_large(cells.measured(), <double>count * sizeof(number))
    cells.copied = PyMem_Malloc((count + 1) * sizeof(number))
    if cells.copied == NULL:
        raise MemoryError()
    return <number *>cells.copied


def read_scalars(values, name, rows=None):
    """A number from each row."""
    cdef tuple items = tuple(values)
    cdef Cells cells = new_cells(len(items), name, rows, None)
    cdef number *out = room_for(cells, cells.count)
    cdef Py_ssize_t i, bools = 0
    cdef int found
    for i in range(cells.count):
        found = FB_I64
        if not read_small_int(PySequence_Fast_ITEMS(items)[i], &out[i].integer):
            found = read_number(items[i], &out[i], cells, i)
        bools += found == FB_BOOL
        cells.spans[i] = fb_span(&out[i], 1, FB_F64 if found == FB_F64 else FB_I64)
    cells.scalar = True
    cells.measured()
    if bools and bools == cells.count:
        cells.dtype = DTYPES[<int>FB_BOOL]
    return cells


def read_sequences(values, name, rows=None, tuple shape=None):
    """A list, array or tensor of numbers for each line. Arrays and tensors are borrowed, not copied."""
    cdef tuple lines = tuple(values)
    cdef list held = []
    cdef Cells cells = new_cells(len(lines), name, rows, held)
    cdef Borrowed array
    cdef Py_ssize_t i, listed = 0, bools = 0, ahead = 0, asked = 0
    if shape is not None:
        cells.shape = shape
    for i in range(cells.count):
        line = lines[i]
        if is_list(line):
            cells.spans[i].length = PySequence_Fast_GET_SIZE(line)
            listed += cells.spans[i].length
            prefetch_list(<PyObject *>line)
            continue
        if not is_array(line) or line.ndim != 1:
            remedy = "Fill or filter such rows" if line is None else "Tokenize text, and nest every row equally deep"
            raise ValueError(f"{cells.place(i)}: found {describe(line)} where a list of numbers belongs. {remedy}.")
        if type(line) is not ndarray and hasattr(line, "filled"):
            raise ValueError(f"{cells.place(i)} is a masked array, whose mask would be lost. Pass its filled().")
        try:
            array = borrow(line)
        except TypeError as error:
            raise ValueError(f"{cells.place(i)}: {error}. Convert them to integers or floats.") from None
        held.append(array)
        cells.spans[i] = array.span
    cdef number *out = room_for(cells, listed)
    for i in range(cells.count):
        while ahead < cells.count and (ahead <= i + 1 or asked < PREFETCHED_ITEMS):
            prefetch_items(PySequence_Fast_ITEMS(lines)[ahead])
            asked += cells.spans[ahead].length
            ahead += 1
        asked -= cells.spans[i].length
        if is_list(lines[i]):
            bools += read_list(lines[i], out, cells, i)
            out += cells.spans[i].length
    cells.measured((<Borrowed>held[0]).span.type if held else FB_I64)
    if bools and bools == listed and not held:
        cells.dtype = DTYPES[<int>FB_BOOL]
    return cells


cpdef Cells read_numbers(values, name, rows, int rank):
    """Cells of values that each have `rank` axes. Short axes other than the last are padded with empty lines."""
    if rank < 2:
        return read_sequences(values, name, rows) if rank else read_scalars(values, name, rows)
    shape = (len(values),)
    for _ in range(rank - 1):
        for i, value in enumerate(values):
            if not (is_list(value) or getattr(value, "ndim", 0) > 0):
                where = place(name, rows, i * shape[0] // len(values))
                raise ValueError(f"{where}: found {repr(value)[:40]} where a list belongs. Nest every row {rank} deep.")
        sizes = list(map(len, values))
        longest = max(sizes, default=0)
        if len(values) * longest > MAX_LINES:
            where = place(name, rows, sizes.index(longest) * shape[0] // len(values))
            raise MemoryError(f"{where} has {longest:,} lists, too many to pad to. Cut it.")
        shape = (*shape, longest)
        values = [inner for value in values for inner in (*value, *[()] * (longest - len(value)))]
    return read_sequences(values, name, rows, shape)


def read_tokens(values, name, rows):
    """Cells of a column that must hold sequences of integers."""
    cdef Cells cells = values if type(values) is Cells else read_numbers(values, name, rows, max(rank_of(values), 1))
    if cells.scalar:
        raise ValueError(f"{cells.place(0)}: found one number where a list of tokens belongs. Give each row a list.")
    if cells.floating and cells.longest:
        raise ValueError(f"{cells.place(cells.first_float())}: found a float among token ids. Pass integers.")
    return cells


cdef Borrowed small_integers(values):
    if not is_list(values):
        return None
    cdef Py_ssize_t i, count = PySequence_Fast_GET_SIZE(values)
    cdef Borrowed out = output(count, INT64)
    if PySequence_Fast_GET_SIZE(values) != count:
        return None
    for i in range(count):
        if not read_small_int(PySequence_Fast_ITEMS(values)[i], int64s(out) + i):
            return None
    return out


def flat_lengths(list rows, name):
    """The column's length in each row, or None unless all are dicts with a list of ints or a vector there."""
    cdef Py_ssize_t i, count = len(rows)
    cdef Borrowed out = output(count, INT64)
    for i in range(count):
        row = rows[i]
        value = (<dict>row).get(name) if type(row) is dict else None
        if type(value) is list:
            if len(<list>value) and type((<list>value)[0]) is not int:
                return None
        elif type(value) is not ndarray or value.ndim != 1 or value.dtype.hasobject:
            return None
        int64s(out)[i] = len(value)
    return out.array


def read_integers(values):
    """A list's ints as an array, or None if it holds anything but ints of up to 30 bits."""
    cdef Borrowed held = small_integers(values)
    return None if held is None else held.array


def as_indices(indices, int64_t size):
    """Row numbers as a new int64 array, checked against a dataset of `size` rows."""
    cdef Borrowed held = small_integers(indices)
    if held is None:
        array = as_array(indices if is_array(indices) else list(indices))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise IndexError(f"row numbers must be a flat list of 64-bit integers, not {describe(indices)}.")
        held = borrow(array.astype(INT64))
    cdef Py_ssize_t i
    for i in range(held.span.length):
        if not 0 <= int64s(held)[i] < size:
            raise IndexError(
                f"row {int64s(held)[i]} is out of range: there are {size:,} rows. "
                "Build the sampler from this dataset's lengths."
            )
    return held.array
