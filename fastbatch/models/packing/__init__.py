"""Keeping packed rows apart."""
