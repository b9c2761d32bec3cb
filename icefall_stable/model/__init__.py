"""The transducer, the encoder interface, and a folder for each family of models."""
