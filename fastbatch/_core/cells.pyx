"""One column of one batch, wherever it came from: spans of (address, length, type)."""

import os

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

cdef bint avx2 = fb_has_avx2() and os.environ.get("FASTBATCH_SIMD") != "baseline"


def simd():
    """The instructions in use. FASTBATCH_SIMD=baseline, set before import, turns AVX2 off."""
    return "avx2" if avx2 else "baseline"


cpdef str place(name, rows, Py_ssize_t position):
    """Names a cell for an error. `rows` has the dataset's row numbers, where they are known."""
    row = f"row {position} of the batch" if rows is None else f"row {rows[position]}"
    return row if name is None else f"column {name!r}, {row}"


@cython.final
cdef class Cells:
    """Lines of numbers. `shape` counts them: (rows,) for scalars and sequences, more for nested values."""

    def __init__(self):
        raise TypeError("Cells are made by the functions that read columns")

    def __dealloc__(self):
        PyMem_Free(self.spans)
        PyMem_Free(self.copied)

    cdef Cells measured(self, int type_if_empty=FB_I64):
        """Finds the extreme lengths, and the dtype that can hold every line."""
        cdef Py_ssize_t i
        cdef int common = -1, other
        cdef int64_t longest = 0, shortest = INT64_MAX if self.count else 0
        for i in range(self.count):
            longest, shortest = max(longest, self.spans[i].length), min(shortest, self.spans[i].length)
            other = self.spans[i].type
            if other != common and self.spans[i].length:
                common = other if common < 0 else FB_F32 if max(common, other) >= <int>FB_F16 else FB_I64
        self.longest, self.shortest = longest, shortest
        if common < 0:
            common = type_if_empty
        self.dtype = DTYPES[common]
        self.floating = common >= <int>FB_F16
        return self

    cpdef str place(self, Py_ssize_t line):
        rows = self.shape[0]
        return place(self.name, self.rows, line * rows // self.count if self.count else 0)

    cpdef lengths(self):
        cdef Borrowed out = output(self.count, INT64)
        cdef Py_ssize_t i
        for i in range(self.count):
            int64s(out)[i] = self.spans[i].length
        return out.array

    def first_float(self):
        """The first line that holds floats, or -1."""
        cdef Py_ssize_t i
        for i in range(self.count):
            if self.spans[i].length and self.spans[i].type >= FB_F16:
                return i
        return -1

    def is_all_ones(self):
        """As a mask nearly always is. False also for the types that masks are seldom stored in."""
        cdef Py_ssize_t i
        cdef int64_t j, other = 0
        cdef fb_span span
        for i in range(self.count):
            span = self.spans[i]
            if span.length and (span.data == NULL or span.type not in (FB_I64, FB_I8, FB_U8, FB_BOOL)):
                return False
            if span.type == FB_I64:
                for j in range(span.length):
                    other |= (<const int64_t *>span.data)[j] ^ 1
            else:
                for j in range(span.length):
                    other |= (<const uint8_t *>span.data)[j] ^ 1
        return other == 0

    def check_aligned(self, Cells inputs not None):
        """Raises unless each line is as long as that of the inputs."""
        cdef Py_ssize_t line = 0
        if not self.scalar and self.count == inputs.count and self.shape == inputs.shape:
            while line < self.count and self.spans[line].length == inputs.spans[line].length:
                line += 1
            if line == self.count:
                return
        raise ValueError(
            f"{self.place(line)} is not as long as {inputs.name!r} there ({inputs.spans[line].length:,}). "
            "Give it one value for each token."
        )

    def flat(self, dtype=INT64):
        """All values end to end, in a new array."""
        cdef Borrowed slots = borrow(self.lengths())
        cdef Borrowed out = batch_output(size_of(self, 0, slots), dtype, self)
        cdef fb_layout layout = fb_layout(0, int64s(slots), 0, 0, FB_VALUES, out.span.type, False)
        write(self, &layout, <void *>out.span.data)
        return out.array

    def window(self, starts, int64_t width):
        """Up to `width` values of each line, from its entry of `starts` on."""
        cdef Borrowed first = vector(starts, FB_I64)
        cdef Cells out = new_cells(self.count, self.name, self.rows, self)
        cdef Py_ssize_t i
        cdef int64_t start
        if self.owner is None and self.copied == NULL:
            raise ValueError("these cells have lengths but no values")
        if first.span.length != self.count or width < 0:
            raise ValueError("a window needs a start for each line, and a width that is not negative")
        for i in range(self.count):
            start = int64s(first)[i]
            if not 0 <= start <= self.spans[i].length:
                raise ValueError(f"{self.place(i)}: the row has changed since the table was split.")
            out.spans[i] = part_of(self.spans[i], start, min(width, self.spans[i].length - start))
        return out.measured(TYPE_CODES[self.dtype])


cdef inline fb_span part_of(fb_span span, int64_t start, int64_t length) noexcept:
    return fb_span(<const char *>span.data + start * fb_type_size(span.type), length, span.type)


cdef Cells new_cells(Py_ssize_t count, name, rows, owner):
    cdef Cells cells = Cells.__new__(Cells)
    cells.spans = <fb_span *>PyMem_Calloc(count + 1, sizeof(fb_span))
    if cells.spans == NULL:
        raise MemoryError()
    cells.count, cells.shape, cells.name, cells.rows, cells.owner = count, (count,), name, rows, owner
    return cells


cdef int check_cells(fb_status status, Cells cells) except -1:
    if status.code != FB_OK:
        error = IndexError if status.code == FB_BAD_INDEX else ValueError
        raise error(f"{cells.place(status.row)}: {problem(status.code)}.")
    return 0


cdef too_large(Cells cells, double size):
    line = int(cells.lengths().argmax()) if cells.count else 0
    return MemoryError(
        f"{cells.place(line)} has {cells.longest:,} values, and the padded batch would need {size / 2**30:,.1f} GiB. "
        "Cut or drop that row, or batch by max_tokens."
    )


cdef Borrowed batch_output(double size, dtype, Cells largest, tuple shape=None):
    # The system may grant more than it has, and kill the process once that is written to.
    cdef double nbytes = size * fb_type_size(FB_I64 if dtype is INT64 else <fb_type><int>TYPE_CODES[dtype])
    if nbytes <= MEMORY_BYTES:
        try:
            return output(<int64_t>size, dtype) if shape is None else borrow(empty(shape, dtype))
        except MemoryError:
            pass
    raise too_large(largest, nbytes)


cdef int write(Cells cells, fb_layout *layout, void *out) except -1:
    cdef fb_status status
    if layout.content == FB_VALUES and cells.owner is None and cells.copied == NULL:
        raise ValueError("these cells have lengths but no values")
    with nogil:
        status = fb_fill(cells.spans, cells.count, layout, avx2, out)
    return check_cells(status, cells)


cdef double size_of(Cells cells, int64_t width, Borrowed slots) except -1:
    cdef double size = 0
    cdef Py_ssize_t i
    if width < 0 or (slots is not None and slots.span.length != cells.count):
        raise ValueError("each line needs a slot, whose width is not negative")
    if slots is None:
        return <double>cells.count * width
    for i in range(cells.count):
        if int64s(slots)[i] < 0:
            raise ValueError(f"{cells.place(i)}: {problem(FB_BAD_LENGTH)}.")
        size += int64s(slots)[i]
    return size


def cells_of(values, lengths, name, rows):
    """Consecutive lines of a flat array. Without values, lines that can only be filled with ones or positions."""
    cdef Borrowed sizes = vector(lengths, FB_I64), held = None if values is None else borrow(values)
    cdef Cells cells = new_cells(sizes.span.length, name, rows, held)
    cdef int64_t start = 0, length, room = INT64_MAX if held is None else held.span.length
    cdef Py_ssize_t i
    for i in range(cells.count):
        length = int64s(sizes)[i]
        if not 0 <= length <= room - start:
            raise ValueError(f"{cells.place(i)}: {problem(FB_BAD_LENGTH)}.")
        cells.spans[i] = fb_span(NULL, length, FB_I64) if held is None else part_of(held.span, start, length)
        start += length
    return cells.measured()


def merge_cells(list parts, positions, name, rows):
    """The parts' lines as one column, in which the i-th of them all stands at positions[i]."""
    cdef Borrowed places = vector(positions, FB_I64)
    cdef Cells part, cells = new_cells(places.span.length, name, rows, tuple(parts))
    cdef Py_ssize_t i, taken = 0
    for part in cells.owner:
        if part is None or part.count > cells.count - taken:
            raise ValueError("there must be a position for each line")
        cells.scalar = part.scalar
        for i in range(part.count):
            if not 0 <= int64s(places)[taken] < cells.count or part.spans[i].data == NULL and part.spans[i].length:
                raise IndexError("a position is out of range")
            cells.spans[int64s(places)[taken]] = part.spans[i]
            taken += 1
    return cells.measured()


def lines_of(list arrays, tuple padded_shape, name, rows):
    """The lines of arrays that are to be padded to `padded_shape` in their leading axes.

    A line is all that lies inside those axes, so images of one width are copied whole.
    """
    cdef list held = [borrow(array) for array in arrays]
    cdef Borrowed one
    cdef int64_t shape[64]
    cdef int64_t padded[64]
    cdef int axis, rank = len(padded_shape)
    cdef int64_t line_length
    cdef Py_ssize_t i, lines = 1
    if rank > 64:
        raise ValueError("arrays have at most 64 axes")
    for axis in range(rank):
        padded[axis] = padded_shape[axis]
        if padded[axis] < 0 or <double>lines * padded[axis] * len(held) * sizeof(fb_span) > MEMORY_BYTES:
            raise MemoryError(f"column {name!r} cannot be padded to {padded_shape}: that needs more memory than there is.")
        lines *= padded[axis]
    cdef Cells cells = new_cells(lines * len(held), name, rows, held)
    cells.shape = (len(held), *padded_shape)
    for i, one in enumerate(held):
        line_length = 1
        for axis in range(one.view.ndim):
            if axis >= rank:
                line_length *= one.view.shape[axis]
            else:
                shape[axis] = one.view.shape[axis]
                if shape[axis] > padded[axis]:
                    raise ValueError(f"{place(name, rows, i)}: {problem(FB_BAD_LENGTH)}.")
        if one.view.ndim < rank:
            raise ValueError(f"{place(name, rows, i)} has too few axes.")
        fb_locate_lines(one.span, shape, padded, rank, line_length, cells.spans + i * lines)
    return cells.measured((<Borrowed>held[0]).span.type if held else FB_I64)


@cython.final
cdef class Chunks:
    """A column as a run of (values, offsets) pairs. Without offsets, `values` has an entry or a line per row."""

    cdef fb_chunk *chunks
    cdef Py_ssize_t count
    cdef list held
    cdef bint scalar

    def __cinit__(self, parts):
        cdef Borrowed values, offsets
        cdef fb_chunk *chunk
        cdef int64_t rows = 0
        parts = tuple(parts)
        self.held = []
        self.chunks = <fb_chunk *>PyMem_Calloc(len(parts) + 1, sizeof(fb_chunk))
        if self.chunks == NULL:
            raise MemoryError()
        for given_values, given_offsets in parts:
            values = borrow(given_values)
            self.held.append(values)
            chunk = self.chunks + self.count
            chunk.values, chunk.first_row = values.span, rows
            if given_offsets is None:
                if not 1 <= values.view.ndim <= 2:
                    raise ValueError("values without offsets must have one or two axes")
                self.scalar = values.view.ndim == 1
                chunk.stride = 1 if self.scalar else values.view.shape[1]
                rows += values.view.shape[0]
            else:
                offsets = borrow(given_offsets)
                if offsets.span.type not in (FB_I32, FB_I64) or offsets.span.length == 0:
                    raise ValueError("offsets must be 32- or 64-bit integers, one more than there are rows")
                self.held.append(offsets)
                chunk.offsets, chunk.wide_offsets = offsets.span.data, offsets.span.type == FB_I64
                rows += offsets.span.length - 1
            chunk.end_row = rows
            self.count += 1

    def locate(self, indices, name, rows):
        """The cells of the rows at `indices`. Errors call those rows by the numbers in `rows`."""
        return self.located(vector(indices, FB_I64), name, rows)

    cdef Cells located(self, Borrowed chosen, name, rows):
        cdef Cells cells = new_cells(chosen.span.length, name, rows, self)
        cdef fb_status status
        with nogil:
            status = fb_locate(self.chunks, self.count, int64s(chosen), cells.count, cells.spans)
        check_cells(status, cells)
        cells.scalar = self.scalar
        return cells.measured(self.chunks[0].values.type if self.count else FB_I64)

    def __dealloc__(self):
        PyMem_Free(self.chunks)


def locate_all(dict columns, indices, rows):
    """The same for each of a table's `Chunks`, by name."""
    cdef Borrowed chosen = vector(indices, FB_I64)
    return {name: (<Chunks?>chunks).located(chosen, name, rows) for name, chunks in columns.items()}


def as_lists(Cells cells not None):
    """Each line as a list of Python numbers, or as one number if the cells are scalars."""
    cdef list lines = [], values = cells.flat(cells.dtype).tolist()
    cdef Py_ssize_t i, start = 0
    if cells.scalar:
        return values
    for i in range(cells.count):
        lines.append(values[start : start + cells.spans[i].length])
        start += cells.spans[i].length
    return lines
