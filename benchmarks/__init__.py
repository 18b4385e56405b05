"""Compares dagwatch with its peers, against a real broker. README.md has the rows and results."""
