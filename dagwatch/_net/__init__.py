"""One connection to a broker. This layer reports a failure, and never retries: `_session` does.

connection   The reader, and the calls that sessions make. Start here.
writer       The queue of frames to send, and the task that writes them.
dial         A byte stream to an address, with or without TLS; `tcp` is the socket under it.
wire         Frames on that stream; `websocket` is the simulator's variant.
handshake    CONNECT and its answer, at a broker or at a proxy.
requests     Replies matched to requests.
pings        The keepalive, and deadlines that allow for a busy connection.
timers       Callbacks after a delay.
http         Requests to the admin service.
auth         TLS contexts, tokens and OAuth 2. `worker_threads` runs their blocking work.
"""
