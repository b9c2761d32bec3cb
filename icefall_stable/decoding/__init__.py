"""Searches, scoring and transcription."""
