"""Saving and resuming a run, with its position, snapshots and weight average."""
