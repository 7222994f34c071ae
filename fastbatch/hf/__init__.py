"""All that fastbatch knows about transformers."""
