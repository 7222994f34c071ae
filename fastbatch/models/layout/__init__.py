"""Where a batch's real tokens are, and what each way to lay them out costs."""
