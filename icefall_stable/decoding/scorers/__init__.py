"""What a beam search can learn from text alone: hotwords and n-gram language models."""
