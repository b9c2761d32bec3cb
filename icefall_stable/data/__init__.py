"""Corpus readers, text normalisation, the tokenizer, checks and batching."""
