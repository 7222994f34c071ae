"""The checks and races that need a GPU. Run `make gpu ARGS=--help`."""
