"""Segment feeds, the inbox that they fill, acknowledgements, and the queue consumer."""
