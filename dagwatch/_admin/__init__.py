"""The client of Pulsar's admin REST API.

client.py has the public `Admin` with its calls for topics. It inherits the others from
subscriptions.py, seeking.py, policies.py and schemas.py, which make requests through requests.py.

stats.py and stalls.py serve `dagwatch lag` and `dagwatch subscriptions`: the first reads a topic's
statistics, and the second explains them. samples.py and rates.py measure the rates that `lag` and
`watch` show. settings.py reads which policies are in force, and the level that sets each.
"""
