"""The reworked Conformer of icefall's pruned_transducer_stateless2 to 5."""
