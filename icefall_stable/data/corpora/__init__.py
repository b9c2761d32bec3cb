"""The corpora of the recipes: where each comes from and how it is laid out."""
