"""The brokers and the proxy, which serve the model to clients over real protocols.

A command takes this way in, and its reply the same way out through the `Peer`:

    a port on loopback or in memory                                      networks.py
      Server              TLS, the bandwidth limit, and crashes          server.py
        Connection        frames, latency and the keep-alive             connection.py
          BrokerHandler   the handshake, and a handler for each command  broker.py
            lookups.py, producers.py, consumers.py, members.py, schemas.py, transactions.py

A request to the admin port goes from the `Server` through `http.py` to `admin.py`, which
leaves those about schemas to `schema_routes.py`.

Handlers are synchronous: they change the model and queue their replies. So each command is atomic,
and the only tasks are those that read, write and wait for a time.
"""
