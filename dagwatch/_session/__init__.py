"""Staying attached to brokers, through any disconnect."""
