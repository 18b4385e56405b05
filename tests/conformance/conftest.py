"""The specification's cases, on the same three backends as the contract tests."""

from tests.contract.conftest import admin, backend, backend_choice, client, namespace, tap, topic

__all__ = ["admin", "backend", "backend_choice", "client", "namespace", "tap", "topic"]
