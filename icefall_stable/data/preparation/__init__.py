"""The one pipeline that turns any corpus into manifests, features and a tokenizer."""
