"""TLS settings and tokens: whom a client trusts, and how it proves who it is.

    security.py      the options `token` and `ssl_context` of one client or admin
    tokens.py        a token, and how to get one from a string, a function or an `OAuth2`
    oauth2.py        the public `OAuth2`, which keeps one token and renews it in time
    key_file.py      the client id and secret, and Pulsar's key file that holds them
    issuer.py        the OAuth 2 exchange: discovery, the token request, and what a refusal means
    issuer_http.py   the blocking HTTP requests under that

No token or secret may appear in an error, a log line or a `repr`. So each is wrapped in a `Token`,
and text from an issuer or a token function is filtered before it is shown.
"""
