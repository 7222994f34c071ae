"""Rows and columns: in memory, on disk and mixed."""
