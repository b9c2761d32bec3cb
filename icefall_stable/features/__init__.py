"""Front ends, which turn a waveform into a model's input."""
