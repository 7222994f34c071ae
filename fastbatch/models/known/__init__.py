"""The code that we have read, and how models and their calls are told apart."""
