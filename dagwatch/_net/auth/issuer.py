"""Gets one token from an OAuth 2 issuer, and explains a failure without quoting a secret.

It takes two steps. Discovery reads the issuer's well-known document, which names the token endpoint
and the ways to present a secret. Then the client credentials grant is posted to that endpoint.

Authlib builds the requests. Its own HTTP clients are not used: they read an answer of any size, and
those on httpx log its headers, in which an issuer may repeat a secret.
"""

import json
import math
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, quote_plus

from .issuer_http import Answer, Exchange, ExchangeError, follow, origin_of, parse_issuer_url
from .key_file import LOGIN_METHODS, Credentials
from .tokens import HIDDEN, Token, hide_possible_tokens

try:
    from authlib.oauth2 import ClientAuth, rfc8414
    from authlib.oauth2.rfc6749.parameters import prepare_token_request
    from authlib.oidc import discovery
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "OAuth2 needs Authlib; install it with the extra dagwatch[oauth2]", name=error.name
    ) from error

# The codes with which issuers answer a secret that is wrong, or is in the wrong place.
_LOGIN_ERRORS = ("invalid_client", "unauthorized_client", "invalid_request")
_TRANSIENT_ERRORS = ("server_error", "temporarily_unavailable", "slow_down")
_UNKNOWN_LIFETIME_SECONDS = 300
_MAX_QUOTED_CHARACTERS = 300
# A word that shares this many characters in a row with a secret is taken for a part of it.
_TELLING_CHARACTERS = 8


@dataclass(frozen=True, slots=True)
class Grant:
    """A token from the issuer, and for how many seconds it is valid."""

    token: Token
    lifetime: float


@dataclass(frozen=True, slots=True)
class Failure:
    """Why there is no token. It is not an exception, whose frames and cause could hold a secret."""

    message: str
    is_refusal: bool = False  # the issuer is at work, and will not serve these credentials


@dataclass(frozen=True, slots=True)
class _Endpoint:
    """Where to ask for a token, and the ways to present the secret, in the order to try them."""

    url: str
    login_methods: tuple[str, ...]


class Issuer:
    """One issuer, as one `OAuth2` uses it. It remembers the endpoint that last gave a token."""

    def __init__(
        self, url: str, audience: str | None, scope: str | None, context: ssl.SSLContext | None
    ) -> None:
        self.url = parse_issuer_url(url, context)
        self._context = context
        self._form = prepare_token_request("client_credentials", audience=audience, scope=scope)
        self._endpoint: _Endpoint | None = None
        self._last_token = Token()

    def no_answer(self, seconds: float) -> Failure:
        return Failure(f"the issuer {self.url} gave no answer within {seconds:g} s")

    def not_asked(self, cause: Exception) -> Failure:
        return Failure(f"cannot ask {self.url} for a token: {cause}")

    def request_token(self, credentials: Credentials, seconds: float) -> Grant | Failure:
        """Ask for a token. It blocks, for about `seconds` at most."""
        # Kept only after a success, so that an endpoint that has moved is discovered again.
        endpoint, self._endpoint = self._endpoint, None
        exchange = Exchange(self._context, seconds)
        try:
            with exchange:
                return self._log_in(exchange, endpoint or self._discover(exchange), credentials)
        except ExchangeError as error:
            if exchange.is_overdue:
                return self.no_answer(seconds)
            return Failure(f"the issuer {self.url} {self._hide(str(error), credentials)}")

    def _discover(self, exchange: Exchange) -> _Endpoint:
        urls = [self.url]
        if "/.well-known/" not in self.url:
            urls = [
                discovery.get_well_known_url(self.url, external=True),
                rfc8414.get_well_known_url(self.url, external=True),
            ]
        answers = []
        for url in urls:
            answers.append(answer := exchange.get(url))
            document = _json_object(answer)
            if answer.status == 200 and isinstance(found := document.get("token_endpoint"), str):
                listed = document.get("token_endpoint_auth_methods_supported")
                methods = [m for m in LOGIN_METHODS if isinstance(listed, list) and m in listed]
                return _Endpoint(follow(answer.url, found), tuple(methods) or LOGIN_METHODS)
            if _is_overloaded(answer):
                raise ExchangeError(f"answered discovery with {_describe(answer)}")
        raise ExchangeError(
            f"names no token_endpoint at {urls[0]}, which gave {_describe(answers[0])}; "
            "check the issuer's URL, with its path"
        )

    def _log_in(
        self, exchange: Exchange, endpoint: _Endpoint, credentials: Credentials
    ) -> Grant | Failure:
        # An issuer may list both methods and still allow each client only one, so both are tried.
        refusals = []
        for method in endpoint.login_methods:
            answer = exchange.post(endpoint.url, *self._encode(credentials, method))
            document = _json_object(answer)
            if answer.status == 200 and "access_token" in document:
                grant = _read_grant(document)
                methods = sorted(endpoint.login_methods, key=lambda each: each != method)
                self._endpoint = _Endpoint(endpoint.url, tuple(methods))
                self._last_token = grant.token
                return grant
            if answer.status != 401 and document.get("error") not in _LOGIN_ERRORS:
                return self._explain(answer, credentials)
            refusals.append(answer)
        return self._explain(refusals[0], credentials)

    def _encode(self, credentials: Credentials, method: str) -> tuple[dict[str, str], str]:
        login = ClientAuth(credentials.client_id, credentials.secret.reveal(), method)
        _, headers, body = login.prepare("POST", "", {}, self._form)
        return dict(headers), body

    def _explain(self, answer: Answer, credentials: Credentials) -> Failure:
        """Sort an answer without a token into a refusal, with its remedy, or a transient fault."""
        document = _json_object(answer)
        code, description = document.get("error"), document.get("error_description")
        # Only the fields that OAuth 2 defines are quoted. An error page may hold anything.
        words, has_code = _describe(answer), isinstance(code, str)
        if isinstance(code, str):
            words = code if re.fullmatch("[a-z_]+", code) else hide_possible_tokens(code)
            words = self._hide(words, credentials)
            if isinstance(description, str):
                words += f": {hide_possible_tokens(self._hide(description, credentials))}"
            words = "".join(filter(str.isprintable, words[:_MAX_QUOTED_CHARACTERS]))
            words += f" (HTTP {answer.status})"
        refuses = answer.status == 401 or (has_code and answer.status in (200, 400, 403))
        if not refuses or code in _TRANSIENT_ERRORS:
            where = self._hide(origin_of(answer.url), credentials)
            return Failure(f"the issuer {self.url} gave no token: {where} answered {words}")
        if code == "invalid_scope":
            remedy = "check the scope, and that the client may ask for it"
        elif answer.status == 401 or code == "invalid_client":
            remedy = "check the client id and the client secret"
        else:
            remedy = (
                "check the client secret, the audience and the scope, "
                "and that the client may use the client credentials grant"
            )
        client = credentials.client_id
        return Failure(
            f"the issuer {self.url} refused the client {client!r}: {words}; {remedy}", True
        )

    def _hide(self, text: str, credentials: Credentials) -> str:
        """Take out the secret, whole or in part, in each form in which it was sent."""
        secret = credentials.secret.reveal()
        basic = self._encode(credentials, "client_secret_basic")[0]["Authorization"].split()[1]
        forms = (secret, quote_plus(secret), quote(secret, safe=""), basic)
        for token in (*map(Token, forms), self._last_token):
            text = token.hide_in(text)
        size = _TELLING_CHARACTERS
        # Without regard to case, since a host name is shown in lower case.
        pieces = {form[i : i + size].lower() for form in forms for i in range(len(form) - size + 1)}
        return " ".join(
            HIDDEN if any(piece in word.lower() for piece in pieces) else word
            for word in text.split()
        )


def _json_object(answer: Answer) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(answer.body), dict):
            return document
    return {}


def _is_overloaded(answer: Answer) -> bool:
    return answer.status >= 500 or answer.status == 429


def _describe(answer: Answer) -> str:
    is_page = answer.body.lstrip().startswith(b"<")
    return f"HTTP {answer.status}" + (" and an HTML page" if is_page else "")


def _read_grant(document: dict[str, Any]) -> Grant:
    """The token, with its lifetime from `expires_in`, or else from its `exp` claim, or a guess."""
    if not isinstance(text := document["access_token"], str):
        raise ExchangeError("gave an access_token that is not a string")
    try:
        token = Token.parse(text)
    except ValueError as fault:
        raise ExchangeError(f"gave an access_token that {fault}") from None
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        if 0 <= (lifetime := float(document["expires_in"])) < math.inf:  # some send a string
            return Grant(token, lifetime)
    if expiry := token.expires_at():
        return Grant(token, max(0, (expiry - datetime.now(UTC)).total_seconds()))
    return Grant(token, _UNKNOWN_LIFETIME_SECONDS)
