"""Checkpoint files, ours and icefall's: safe loading, formats, averaging and repair."""
