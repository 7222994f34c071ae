"""`attach`, for transformers' Trainer and its subclasses."""
