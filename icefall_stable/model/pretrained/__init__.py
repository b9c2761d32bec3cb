"""Encoders that others have trained, loaded through transformers. It is imported only once a model is asked for."""
