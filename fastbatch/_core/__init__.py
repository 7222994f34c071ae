"""Bindings to the C kernels: they check buffers and release the GIL, and decide nothing."""
