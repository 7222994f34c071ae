"""Pure functions of lengths, options, seed and epoch. They never see tokens."""
