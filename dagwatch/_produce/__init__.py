"""Routing to lanes, batching, and the hand-over from a sealed segment to its children."""
