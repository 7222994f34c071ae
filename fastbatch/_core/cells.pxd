cimport cython

from fastbatch._core.buffers cimport *

@cython.final
cdef class Cells:
    cdef fb_span *spans
    cdef Py_ssize_t count
    cdef void *copied
    cdef object owner
    cdef readonly int64_t longest, shortest
    cdef readonly object dtype
    cdef readonly bint scalar, floating
    cdef public object name, rows
    cdef public tuple shape

    cdef Cells measured(self, int type_if_empty=*)
    cpdef str place(self, Py_ssize_t line)
    cpdef lengths(self)

cpdef str place(name, rows, Py_ssize_t position)
cdef Cells new_cells(Py_ssize_t count, name, rows, owner)
cdef int check_cells(fb_status status, Cells cells) except -1
cdef too_large(Cells cells, double size)
cdef Borrowed batch_output(double size, dtype, Cells largest, tuple shape=*)
cdef double size_of(Cells cells, int64_t width, Borrowed slots) except -1
cdef int write(Cells cells, fb_layout *layout, void *out) except -1
