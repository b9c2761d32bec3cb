"""Measurements that drive the trainer from outside: comparisons, benchmarks and the fault drill."""
