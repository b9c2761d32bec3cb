"""Transducer and CTC losses."""
