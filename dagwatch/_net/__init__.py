"""One connection to a broker, which knows nothing of retrying."""
