"""What `attach` does to any trainer, and all that it does by default."""
