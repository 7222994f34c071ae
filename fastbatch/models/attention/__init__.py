"""Attention, and other layers that mix tokens, over a line of rows."""
