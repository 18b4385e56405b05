"""Whom a client trusts, and how it proves who it is."""

import ssl
from functools import cached_property

from ..._model.addresses import Address
from ..._model.errors import AuthError
from .tokens import Token, TokenOption, TokenSource


class Security:
    """The options `token` and `ssl_context`, checked once against the URL that they go with."""

    def __init__(
        self, first: Address, token: TokenOption | None, ssl_context: ssl.SSLContext | None
    ) -> None:
        self.requires_tls = first.is_tls
        self.tokens = TokenSource(token)
        self._given_context = ssl_context
        if ssl_context is None:
            return
        require_client_context(ssl_context)
        if not first.is_tls:
            raise ValueError(
                f"{first} is not encrypted, so ssl_context= would have no effect; "
                f"use {first.tls_scheme}:// with the broker's TLS port, or leave it out"
            )

    @property
    def may_have_certificate(self) -> bool:
        """A context does not tell whether it holds one."""
        return self._given_context is not None

    def context_for(self, address: Address) -> ssl.SSLContext | None:
        return self._context if address.is_tls else None

    @cached_property
    def _context(self) -> ssl.SSLContext:
        return self._given_context or ssl.create_default_context()

    def explain_rejection(self, refusal: str, token: Token) -> AuthError:
        """Discard a token that a broker has rejected, and work out why it did.

        A broker gives the same words whatever is wrong with the credentials.
        """
        self.tokens.discard(token)
        if expiry := token.expired_at():
            remedy = f"the token expired at {expiry:%Y-%m-%d %H:%M:%S} UTC, so get a new one"
            if not self.tokens.can_renew:
                remedy += "; a token given as a function is renewed as needed"
        elif token:
            remedy = self.tokens.rejection_remedy
        else:
            remedy = "no token was given, so pass one with token="
            if self.requires_tls:
                remedy += ", or use a client certificate that the broker trusts"
        error = AuthError(f"{refusal}; {remedy}")
        error.retryable = self.tokens.can_renew
        return error


def require_client_context(context: object) -> None:
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"ssl_context must be an SSLContext, not {type(context).__name__}")
    if context.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError("ssl_context is a server's; make it with ssl.create_default_context()")


def require_no_downgrade(origin: Address, destination: Address) -> None:
    if origin.is_tls and not destination.is_tls:
        raise ValueError(
            f"{destination} is not encrypted, and a client that uses TLS dials no such address; "
            f"enable TLS on that broker, and name it with {destination.tls_scheme}://"
        )
