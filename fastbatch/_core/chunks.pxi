# Reading rows that lie in flat buffers.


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
        cdef Borrowed chosen = vector(indices, FB_I64)
        cdef Cells cells = new_cells(chosen.span.length, name, rows, self)
        cdef fb_status status
        with nogil:
            status = fb_locate(self.chunks, self.count, int64s(chosen), cells.count, cells.spans)
        check_cells(status, cells)
        cells.scalar = self.scalar
        return cells.measured(self.chunks[0].values.type if self.count else FB_I64)

    def __dealloc__(self):
        PyMem_Free(self.chunks)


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
