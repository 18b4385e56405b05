"""The client of Pulsar's admin REST API.

client.py has the public `Admin` with its calls for topics. It inherits the others from
subscriptions.py, policies.py and schemas.py, and all make their requests through requests.py.

stats.py and stalls.py serve `dagwatch lag` and `dagwatch subscriptions`: the first reads a topic's
statistics, and the second explains them.
"""
