"""Encoders that others have trained, loaded through transformers. Only `source.import_transformers` imports it."""
