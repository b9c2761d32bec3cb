"""Compact checkpoints, icefall's format and ONNX."""
