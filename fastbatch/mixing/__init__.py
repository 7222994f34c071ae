"""Several datasets as one, in chosen proportions."""
