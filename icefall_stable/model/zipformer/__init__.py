"""icefall's Zipformer (Yao et al., 2024), with its causal form."""
