"""POST requests to a link's target, and what their failures mean to an operator."""

import ssl
import time
from base64 import b64encode
from email.utils import parsedate_to_datetime
from functools import lru_cache
from http import HTTPStatus
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from eventservice.http_client import HttpClient
from eventservice.links.target import CONNECT_SECONDS, Outage, seconds_for

MAX_REPLY_BYTES = 64 << 10
IDLE_SECONDS = 1.5  # servers close idle connections, some after only 2 s


class Reply(NamedTuple):
    status: int
    retry_after: float | None  # seconds
    body: bytes

    def __str__(self) -> str:
        """In our own words: a server's could quote a secret."""
        words = f" {HTTPStatus(self.status).phrase}" if self.status in list(HTTPStatus) else ""
        redirect = "; a link follows no redirect" if 300 <= self.status < 400 else ""
        return f"the target answered {self.status}{words}{redirect}"


@lru_cache(64)
def _tls(ca: str) -> ssl.SSLContext:
    """With a CA, it trusts no other."""
    return ssl.create_default_context(cadata=ca or None)


def _seconds_in(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    try:
        text = retry_after.strip()
        return float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None


class Poster:
    def __init__(self, url: str, ca: str) -> None:
        parts = urlsplit(url)
        self._connection = HttpClient(parts, lambda: _tls(ca), CONNECT_SECONDS)
        self._path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._headers = {"User-Agent": "eventservice"}
        if parts.username is not None:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {b64encode(credentials).decode()}"
        self._used_at = 0.0

    def post(self, body: bytes, headers: dict[str, str], more_path: str = "") -> Reply:
        connection = self._connection
        if time.monotonic() - self._used_at > IDLE_SECONDS:
            connection.close()
        try:
            path, seconds = self._path + more_path, seconds_for(len(body))
            response = connection.request("POST", path, body, self._headers | headers, seconds)
            reply = Reply(
                response.status,
                _seconds_in(response.getheader("Retry-After")),
                response.read(MAX_REPLY_BYTES),
            )
        except (OSError, HTTPException) as error:
            connection.close()
            raise Outage(_explained(error), smaller=isinstance(error, TimeoutError)) from None
        if not response.isclosed():
            connection.close()
        self._used_at = time.monotonic()
        return reply

    def close(self) -> None:
        self._connection.close()


def _explained(error: Exception) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            return f"the target's certificate is not trusted ({error.verify_message}); check --ca"
        case ssl.SSLError():
            return f"TLS with the target failed ({error.reason})"
        case TimeoutError():
            return "the target does not answer"
        case OSError():
            return f"cannot reach the target: {error.strerror or 'it closed the connection'}"
    return "the target's answer is not HTTP, or broke off"
