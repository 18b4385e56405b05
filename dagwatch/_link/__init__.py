"""Connections, and the supervisor that keeps sessions attached through their loss."""
