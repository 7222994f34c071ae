"""Datasets that can only be iterated, shared among workers and ranks."""
