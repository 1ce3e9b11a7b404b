"""Requests to one server, over a connection that is kept. No redirect is followed, and no proxy is used.

The standard library makes them, so that links and commands need no extra.
"""

import ssl
from collections.abc import Callable
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult


class HttpClient:
    """Its methods raise OSError or HTTPException. Close it then, and it connects again when next used."""

    def __init__(self, url: SplitResult, trust: Callable[[], ssl.SSLContext], connect_seconds: float) -> None:
        host = url.hostname or ""
        self._connection = (
            HTTPSConnection(host, url.port or 443, timeout=connect_seconds, context=trust())
            if url.scheme == "https"
            else HTTPConnection(host, url.port or 80, timeout=connect_seconds)
        )
        self._is_broken = False

    def connect(self) -> None:
        """Does nothing if it is connected."""
        if self._is_broken:
            self.close()
        if self._connection.sock is None:
            self._connection.connect()

    def request(
        self, verb: str, path: str, body: bytes | None, headers: dict[str, str], silence_seconds: float
    ) -> HTTPResponse:
        self.connect()
        self._connection.sock.settimeout(silence_seconds)
        try:
            self._connection.request(verb, path, body, headers)
        except (ConnectionError, ssl.SSLEOFError):  # it may have answered, as with 413, before it closed
            self._is_broken = True
        return self._connection.getresponse()

    def close(self) -> None:
        self._connection.close()
        self._is_broken = False
