"""Calls from another machine: to the esweb at ES_SERVER, with ES_TOKEN, trusting ES_CA."""

import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import SplitResult, urlsplit

from eventservice.admin.transport import ServiceGone, result_of
from eventservice.errors import CommandError, UsageError
from eventservice.home import Home
from eventservice.http_client import HttpClient
from eventservice.network import is_loopback

CONNECT_SECONDS, SILENCE_SECONDS = 10, 120
JSON = "application/json"


class Unreachable(CommandError):
    """No request was sent."""


class Problem(CommandError):
    """esweb has refused a request."""

    def __init__(self, status: int, detail: str, cause: str) -> None:
        super().__init__(detail)
        self.status = status
        self.cause = cause  # the name of the service's minor code, or empty


class Server:
    def __init__(self, home: Home) -> None:
        self.url = home.server
        parts = _checked_url(self.url)
        self._prefix = parts.path.rstrip("/")
        self._token = _token()
        self._connection = HttpClient(parts, _trust, CONNECT_SECONDS)
        if home.system and self.call("status", {})["system"] != home.system:
            raise UsageError(f"{self.url} does not serve the system {home.system}; check ES_SERVER and -M")

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """An admin call. It has a connection of its own: on one that had gone stale, it would be in doubt."""
        body = arguments | {"emit": True} if "emit" in arguments else arguments
        try:
            with closing(self), self._response("POST", f"/v1/admin/{method}", body) as response:
                if "emit" in arguments:
                    return result_of(lambda: _line_of(response), arguments, self.url)
                return self._json(response)["result"]
        except Problem as problem:
            if problem.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise UsageError(str(problem)) from None
            raise

    def request(self, verb: str, path: str, body: object = None, media_type: str = JSON) -> Any:
        """Keeps its connection open. Raises Unreachable, ServiceGone or Problem."""
        with self._response(verb, path, body, media_type) as response:
            return self._json(response)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _response(self, verb: str, path: str, body: object, media_type: str = JSON) -> Iterator[HTTPResponse]:
        """A redirect is not followed, since it would hand the token on."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": media_type}
        content = None if body is None else json.dumps(body).encode()
        try:
            self._connect()
            with self._hearing():
                response = self._connection.request(
                    verb, self._prefix + path, content, headers, SILENCE_SECONDS
                )
            if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise self._refusal(response)
            yield response
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        try:
            self._connection.connect()
        except ssl.SSLCertVerificationError as error:
            cure = "name its CA's certificate in ES_CA, and use a host name that it is for"
            raise CommandError(f"{self.url} is not trusted: {error.verify_message}; {cure}") from None
        except OSError as error:
            raise Unreachable(
                f"cannot reach {self.url}: {error.strerror or error}; check ES_SERVER"
            ) from None

    @contextmanager
    def _hearing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException):
            raise ServiceGone(f"{self.url} went away before it answered; try again") from None

    def _json(self, response: HTTPResponse) -> Any:
        with self._hearing():
            content = response.read()
        try:
            return json.loads(content or "null")
        except ValueError:
            raise self._stranger(response) from None

    def _refusal(self, response: HTTPResponse) -> CommandError:
        is_ours = response.headers.get_content_type() == "application/problem+json"
        problem: Mapping[str, Any] = self._json(response) if is_ours else {}
        if response.status in (502, 503, 504) and not problem.get("cause"):  # a proxy's, or the service's
            return ServiceGone(problem.get("detail") or f"{self.url} answers {response.status}; try again")
        if not (is_ours or response.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            return self._stranger(response)
        return Problem(response.status, problem.get("detail", response.reason), problem.get("cause", ""))

    def _stranger(self, response: HTTPResponse) -> CommandError:
        return CommandError(f"{self.url} answers {response.status}, but not as esweb does; check ES_SERVER")


def _line_of(response: HTTPResponse) -> bytes:
    with suppress(OSError, HTTPException):
        return response.readline()
    return b""


def _checked_url(url: str) -> SplitResult:
    """No message quotes a wrong one, which may hold a secret."""
    form = "ES_SERVER must be esweb's address, such as https://events.example.com:11180"
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise UsageError(form) from None
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search("[^!-~]|[@?#]", url):
        raise UsageError(form)
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise UsageError("ES_SERVER must start with https://, or the token would cross the network in clear")
    return parts


def _token() -> str:
    token = os.environ.get("ES_TOKEN", "").strip("\ufeff \t\r\n")
    if not re.fullmatch("[!-~]+", token):
        raise UsageError("with ES_SERVER, ES_TOKEN must hold a token; estoken add makes one")
    return token


def _trust() -> ssl.SSLContext:
    file = os.environ.get("ES_CA") or None
    try:
        return ssl.create_default_context(cafile=file)
    except OSError as error:
        raise UsageError(f"ES_CA must name a file of certificates in PEM: {file}: {error.strerror}") from None
