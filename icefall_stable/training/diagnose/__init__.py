"""Finding the cause of a fault: dumps, replay, tracing and pictures."""
