"""The check that a method is right for a model."""
