"""Searches, scoring, transcription and export."""
