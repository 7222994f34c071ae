"""One unpadded pass, from the head to the backbone and back. Start with `backbone.py`."""
