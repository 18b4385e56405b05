"""An operator's calls on a subscription: to peek at its backlog, and to skip a message.

They join no group and register nothing. They attach to a segment's cursor for a moment, as a
consumer of their own (`cursor.py`), and read all else with temporary readers.
"""
