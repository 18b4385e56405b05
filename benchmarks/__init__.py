"""Measurements against a real broker.

`python -m benchmarks` compares dagwatch with its Python peers, as docs/performance.md describes.
The modules that run on their own have their method at the top.
"""
