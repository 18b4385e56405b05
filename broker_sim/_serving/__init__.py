"""The brokers: their listeners, command handlers and admin routes."""
