"""The fastbatch command."""
