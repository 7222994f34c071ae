"""Changing a module for one call, or for a while, so that nobody else notices."""
