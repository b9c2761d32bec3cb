"""The Conformer transducer, its checkpoints and their averaging."""
