"""The bytes of an HTTP response, for a test that plays the admin service."""


def http(status, body=b"", header=b""):
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, header, len(body), body)
