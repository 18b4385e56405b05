"""The client of Pulsar's admin REST API."""
