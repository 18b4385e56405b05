"""Gunicorn's settings for django_service.py."""


def post_worker_init(worker: object) -> None:
    """It runs in each worker: after the fork and gevent's patching, and before any request."""
    import django_service

    django_service.connect()
