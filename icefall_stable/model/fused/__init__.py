"""The encoder's fast path for float32 on the CPU: native kernels between the matrix products, and no padded frames.

It computes the same function as the plain modules, from the same parameters and the same random draws.
"""
