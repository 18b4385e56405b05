"""What a peer's first bytes say about a URL that names the wrong port."""

from .._model.addresses import Address

_TLS_ALERT = b"\x15\x03"


def with_port_advice(fault: str, address: Address, first_bytes: bytes) -> str:
    """Add a remedy to the failure of a first exchange, if there is one to give."""
    if first_bytes.startswith(_TLS_ALERT):
        return f"{fault}; that port expects TLS, so use {address.tls_scheme}://"
    if first_bytes.startswith(b"HTTP/") and address.plain_scheme == "pulsar":
        usual_port = 6651 if address.is_tls else 6650
        return f"{fault}; that is an HTTP port, so use the broker's own, usually {usual_port}"
    if first_bytes or "client certificate" in fault:
        return fault
    # Pulsar hangs up without a word on any protocol that it does not expect.
    if address.plain_scheme == "http":
        advice = f"check that it is the HTTP port, usually {8443 if address.is_tls else 8080}"
    else:
        advice = "check that a broker serves that port"
    if address.is_tls:
        return f"{fault}; {advice}, and whether it wants a client certificate"
    return f"{fault}; {advice}, and use {address.tls_scheme}:// if it expects TLS"
