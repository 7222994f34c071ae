"""Borrowing memory from Python objects, and turning the kernels' statuses into exceptions."""

import os
import sys

import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer

MAX_ROWS = MAX_LENGTH = INT32_MAX
# numpy has no bfloat16, so its bits travel under a dtype that nothing else uses.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
# In the order of fb_type.
DTYPES = (*map(np.dtype, "? i1 u1 i2 u2 i4 u4 i8 u8 f2".split()), BFLOAT16, np.dtype("f4"), np.dtype("f8"))
TYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
ndarray, generic, empty = np.ndarray, np.generic, np.empty
INT32, INT64 = DTYPES[<int>FB_I32], DTYPES[<int>FB_I64]
MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2.0**46


cpdef bint is_tensor(value):
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


cpdef as_array(value):
    """A tensor or array as an array, without a copy unless it is on another device."""
    if isinstance(value, ndarray) or not is_tensor(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.uint16).numpy(force=True).view(BFLOAT16)
    return value.numpy(force=True)


cpdef bint is_supported(dtype):
    """Whether the kernels can read values of this dtype, in some byte order."""
    return dtype.newbyteorder("=") in TYPE_CODES


@cython.final
@cython.freelist(64)
cdef class Borrowed:
    """An array's memory, pinned for as long as this lives. It is copied if C could not read it as it is."""

    def __dealloc__(self):
        if self.view.obj is not None:
            PyBuffer_Release(&self.view)


cdef Borrowed borrow(array):
    if type(array) is not ndarray:
        array = as_array(array)
    dtype = array.dtype
    code = <int>FB_I64 if dtype is INT64 else TYPE_CODES.get(dtype)
    if code is None:
        if not is_supported(array.dtype):
            raise TypeError(f"values of type {array.dtype} are not real numbers")
        return borrow(array.astype(array.dtype.newbyteorder("=")))
    cdef Borrowed held = Borrowed.__new__(Borrowed)
    PyObject_GetBuffer(array, &held.view, PyBUF_STRIDES)
    if not PyBuffer_IsContiguous(&held.view, b"C") or (held.view.len and <uintptr_t>held.view.buf % held.view.itemsize):
        return borrow(array.copy(order="C"))
    held.array = array
    held.span = fb_span(held.view.buf, held.view.len // held.view.itemsize, <fb_type><int>code)
    return held


cdef Borrowed vector(array, fb_type wanted):
    cdef Borrowed held = borrow(array)
    if held.span.type != wanted or held.view.ndim != 1:
        raise TypeError(f"expected a vector of {DTYPES[<int>wanted]}, not {held.array.dtype} of shape {held.array.shape}")
    return held


cdef Borrowed row_vector(array):
    cdef Borrowed held = vector(array, FB_I32)
    if held.span.length > INT32_MAX:
        raise ValueError(f"a plan has at most {MAX_ROWS:,} rows")
    return held


cdef Borrowed output(int64_t size, dtype):
    return borrow(empty(size, dtype))


cdef Borrowed changeable(array, fb_type wanted):
    cdef Borrowed held = vector(array, wanted)
    if held.array is not array or held.view.readonly:
        raise ValueError("an array that is changed in place must be writable, aligned, contiguous and in native order")
    return held


cdef Borrowed segments(offsets, int64_t limit):
    """Offsets that are known to rise within [0, limit]."""
    cdef Borrowed held = vector(offsets, FB_I64)
    check_offsets(held.array, limit, "offsets")
    return held


cdef str problem(fb_code code):
    if code == FB_BAD_INDEX:
        return "an index is out of range"
    if code == FB_BAD_OFFSETS:
        return "its offsets decrease or point outside the values. The data is damaged: build it again"
    if code == FB_BAD_LENGTH:
        return "its length is negative or does not fit"
    if code == FB_BAD_TYPE:
        return "its dtype differs from the other rows'. Give every row the same dtype"
    return "a value overflows int64 or float32, which batches are made of. Scale it, or store it as text"


cdef int check(fb_status status) except -1:
    if status.code == FB_NO_MEMORY:
        raise MemoryError()
    if status.code != FB_OK:
        raise (IndexError if status.code == FB_BAD_INDEX else ValueError)(f"row {status.row}: {problem(status.code)}.")
    return 0


cpdef check_offsets(offsets, int64_t limit, what, int64_t first_row=0):
    """Raises unless the offsets never decrease and stay within [0, limit]."""
    cdef Borrowed held = borrow(offsets)
    cdef fb_status status
    if held.span.type not in (FB_I32, FB_I64) or held.span.length == 0:
        raise ValueError(f"{what}: offsets must be 32- or 64-bit integers, one more than there are rows.")
    with nogil:
        status = fb_check_offsets(held.span.data, held.span.type == FB_I64, held.span.length - 1, limit)
    if status.code != FB_OK:
        raise ValueError(f"{what}, row {first_row + status.row}: {problem(status.code)}.")


cdef Borrowed plan_output(int64_t size, dtype):
    """Large arrays lie on whole huge pages: faulting in small ones takes as long as the planning itself."""
    cdef int64_t nbytes = size * dtype.itemsize, huge_page = 1 << 21
    if nbytes < huge_page:
        return output(size, dtype)
    memory = empty(nbytes + 2 * huge_page, np.uint8)  # numpy asks for huge pages from 4 MiB on.
    start = -memory.ctypes.data % huge_page
    return borrow(memory[start : start + nbytes].view(dtype))
