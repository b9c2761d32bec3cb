"""Matching transcripts to audio: cutting long recordings into utterances, and finding wrong labels."""
