"""What we know of transformers' models: unpadding, attention over rows, and the check of both."""
