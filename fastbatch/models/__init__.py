"""Taking the padding out inside transformers' models. docs/architecture.md gives the order of the folders."""

from fastbatch.models import restore

restore.provide_old_names()
