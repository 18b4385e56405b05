"""Staying attached to brokers, through any disconnect. Start with `reconnect.py`.

reconnect   The rule: when to retry, after what delay, and what is fatal.
lifecycle   `Resource`, the base of the client, watches, producers and consumers.
status      A resource's state and outages, summed over its sessions.
session     One thing that a resource has set up at a broker, and sets up again after a loss.
lookup      Which broker a session belongs on.
link        The connection, redialled as needed, that the sessions on one route share.
pool        All the links of a client.
settings    The client's options.
"""
