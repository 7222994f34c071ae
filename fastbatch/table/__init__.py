"""Columns over buffers, and every other source of rows."""
