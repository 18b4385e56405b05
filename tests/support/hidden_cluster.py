"""A real cluster as an operator would run it, whose brokers' own ports no client may use."""

import base64
import secrets
import time

import jwt

from tests.support.credentials import TOKEN_PLUGIN, Authority, _as_pkcs8
from tests.support.proxy import StandInProxy
from tests.support.pulsar import TRANSACTIONS, Cluster, free_ports


class HiddenCluster(Cluster):
    """Two brokers with an internal and an external listener, TLS ports, tokens and transactions.

    A client without a token is the superuser, so that Java needs none. One with a token has that
    token's role, which proves that the token has arrived.
    """

    def __init__(self, folder, *, port=None, key=None):
        self.authority, self._key = Authority(), key or secrets.token_bytes(32)
        self.ca_file = folder / "ca.pem"
        self.authority.ca.cert_pem.write_to_path(self.ca_file)
        certificate = self.authority.ca.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "broker.pem")
        (folder / "broker.key").write_bytes(_as_pkcs8(certificate.private_key_pem.bytes()))

        base = port or free_ports(13)
        # A broker's web service has the port after its binary one.
        internal = {n: base + 2 * n for n in (1, 2)}
        self.external = {n: base + 4 + 2 * n for n in (1, 2)}
        self._tls = {n: base + 9 + n for n in (1, 2)}
        # As of a load balancer that forwards to broker 1's internal port.
        self.balancer_url = f"pulsar://127.0.0.1:{base + 12}"
        self.external_url = "pulsar://" + ",".join(_addresses(self.external))
        self.external_admin_url = "http://" + ",".join(_addresses(self.external, 1))
        self.internal_ports = [*range(base + 2, base + 6), *self._tls.values()]
        self.all_ports = list(range(base + 2, base + 13))

        listeners = []
        for n, port in self.external.items():
            outside = f"external:pulsar://127.0.0.1:{port},external:http://127.0.0.1:{port + 1}"
            inside = (
                f"internal:pulsar://127.0.0.1:{internal[n]},"
                f"internal:pulsar+ssl://127.0.0.1:{self._tls[n]}"
            )
            balanced = f",internal:{self.balancer_url}" if n == 1 else ""
            listeners += [
                f"{n}:advertisedListeners={inside},{outside}",
                f"{n}:bindAddresses={outside}{balanced}",
                f"{n}:brokerServicePortTls={self._tls[n]}",
            ]
        super().__init__(
            folder,
            *listeners,
            *TRANSACTIONS,
            "internalListenerName=internal",
            f"tlsCertificateFilePath={folder / 'broker.pem'}",
            f"tlsKeyFilePath={folder / 'broker.key'}",
            "authenticationEnabled=true",
            "authenticationProviders="
            "org.apache.pulsar.broker.authentication.AuthenticationProviderToken",
            f"tokenSecretKey=data:;base64,{base64.b64encode(self._key).decode()}",
            "authorizationEnabled=true",
            "anonymousUserRole=admin",
            "superUserRoles=admin",
            f"brokerClientAuthenticationPlugin={TOKEN_PLUGIN}",
            f"brokerClientAuthenticationParameters=token:{self.token('admin')}",
            port=base,
        )

    def token(self, role, lifetime=7200):
        return jwt.encode({"sub": role, "exp": int(time.time() + lifetime)}, self._key, "HS256")

    def proxy(self, *, tls=False, tls_to_brokers=False, any_broker=None):
        """With `any_broker`, it picks the broker of that number whenever it has the choice."""
        brokers = _addresses(self._tls if tls_to_brokers else self.ports)
        return StandInProxy(
            brokers,
            _addresses(self.ports, 1),
            any_broker=any_broker and brokers[any_broker - 1],
            ssl_context=self.authority.server() if tls else None,
            broker_ssl_context=self.authority.client() if tls_to_brokers else None,
        )


def _addresses(ports, offset=0):
    return [f"127.0.0.1:{port + offset}" for port in ports.values()]
