"""The parts of a step: the objective, its passes, precision, the optimizer and the exchange between ranks."""
