"""The TLS context and the tokens that all connections of one client or admin share."""

import _ssl
import ssl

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
        self._given_context = self._context = ssl_context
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
        """Whether we may be presenting a client certificate. A given context does not tell."""
        return self._given_context is not None

    def context_for(self, address: Address) -> ssl.SSLContext | None:
        """The context with which to dial an address, or None if that is not encrypted."""
        if not address.is_tls:
            return None
        if self._context is None:  # only now, since loading the system's authorities is slow
            self._context = ssl.create_default_context()
        return self._context

    def explain_rejection(self, refusal: str, token: Token) -> AuthError:
        """Discard a token that a broker has rejected, and return an error with the likely cause.

        A broker gives the same words whatever is wrong with the credentials. The error is
        retryable if another token can be had.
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
    # The base class, since gevent replaces `ssl.SSLContext` and this one may be older than that.
    if not isinstance(context, _ssl._SSLContext):
        raise TypeError(f"ssl_context must be an SSLContext, not {type(context).__name__}")
    if context.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError("ssl_context is a server's; make it with ssl.create_default_context()")


def require_no_downgrade(origin: Address, destination: Address) -> None:
    """Refuse to be sent from an encrypted address to a plain one, where a token would show."""
    if origin.is_tls and not destination.is_tls:
        raise ValueError(
            f"{destination} is not encrypted, and a client that uses TLS dials no such address; "
            f"enable TLS on that broker, and name it with {destination.tls_scheme}://"
        )
