"""Measurements against a real broker. Each module has its method at the top."""
