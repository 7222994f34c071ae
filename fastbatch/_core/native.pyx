"""Bindings to csrc/. One extension, so that the kernels are compiled and loaded once."""

import os
import sys
import threading
from collections.abc import Mapping

import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t, uint8_t, uint64_t, uintptr_t

from fastbatch._core.kernels cimport *

include "buffers.pxi"
include "cells.pxi"
include "lists.pxi"
include "chunks.pxi"
include "fill.pxi"
include "plans.pxi"
include "packs.pxi"
include "rows.pxi"
