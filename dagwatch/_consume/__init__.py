"""One engine of segment feeds, an inbox and acknowledgements, and the consumers on it."""
