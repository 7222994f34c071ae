"""Tables on disk, and the cache of computed columns."""
