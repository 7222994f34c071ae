"""Trainer on batches that we plan, for a user who asks for other batches than the trainer's own."""
