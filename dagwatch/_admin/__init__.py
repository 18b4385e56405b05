"""The client of Pulsar's admin REST API.

client.py has the public `Admin`. stats.py and stalls.py serve `dagwatch lag` and `dagwatch
subscriptions`: the first reads a topic's statistics, and the second explains them.
"""
