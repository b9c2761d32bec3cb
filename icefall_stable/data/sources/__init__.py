"""Readers for the forms in which people keep their own recordings and transcripts."""
