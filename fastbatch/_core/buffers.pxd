cimport cython
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint8_t, uint64_t, uintptr_t

from fastbatch._core.kernels cimport *

cdef tuple DTYPES
cdef dict TYPE_CODES
cdef object ndarray, generic, empty, INT32, INT64
cdef double MEMORY_BYTES

@cython.final
cdef class Borrowed:
    cdef Py_buffer view
    cdef fb_span span
    cdef object array

cpdef bint is_tensor(value)
cpdef as_array(value)
cpdef bint is_supported(dtype)
cpdef check_offsets(offsets, int64_t limit, what, int64_t first_row=*)
cdef Borrowed borrow(array)
cdef Borrowed vector(array, fb_type wanted)
cdef Borrowed row_vector(array)
cdef Borrowed output(int64_t size, dtype)
cdef Borrowed plan_output(int64_t size, dtype)
cdef Borrowed changeable(array, fb_type wanted)
cdef Borrowed segments(offsets, int64_t limit)
cdef str problem(fb_code code)
cdef int check(fb_status status) except -1

cdef inline int32_t *int32s(Borrowed held) noexcept nogil:
    return <int32_t *>held.span.data

cdef inline int64_t *int64s(Borrowed held) noexcept nogil:
    return <int64_t *>held.span.data
