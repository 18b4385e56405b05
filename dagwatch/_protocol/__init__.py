"""Bytes to commands and back. No I/O; shared with the simulator."""
