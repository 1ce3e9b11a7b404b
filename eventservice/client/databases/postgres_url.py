"""A postgresql:// URL, which the library opens with psycopg."""

from typing import Any

import psycopg
from psycopg import pq

from eventservice.client.errors import DatabaseAway, DatabaseUnusable, one_line
from eventservice.client.retry import RetryPolicy
from eventservice.database_url import connection_options

# Unless the URL says otherwise, notice within half a minute that the server has vanished.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_UNDECODABLE = {b"SQL_ASCII", b"EUC_TW"}  # client encodings in which psycopg cannot give text as str


class PostgresUrl:
    def __init__(self, url: str) -> None:
        try:
            given = connection_options(url)
        except ValueError as error:
            raise DatabaseUnusable(str(error)) from None
        self._options: dict[str, Any] = _CONNECTION_DEFAULTS | given
        if "," in given.get("host", ""):
            self._options.setdefault("target_session_attrs", "read-write")

    def open(self, **overrides: Any) -> psycopg.Connection[Any]:
        connection = psycopg.connect(autocommit=True, **self._options | overrides)
        if connection.pgconn.parameter_status(b"client_encoding") not in _UNDECODABLE:
            return connection
        connection.close()
        self._options["client_encoding"] = "UTF8"
        return self.open(**overrides)

    def can_prepare(self, retry: RetryPolicy) -> bool:
        """Waits for the server, and raises DatabaseAway if `retry` gives up."""
        conninfo = psycopg.conninfo.make_conninfo(**self._options).encode()
        while True:
            was_up = pq.PGconn.ping(conninfo) == pq.Ping.OK
            try:
                with self.open(target_session_attrs="any") as connection:  # a fail-over may be under way
                    [(slots,)] = connection.execute("show max_prepared_transactions")
                break
            except psycopg.OperationalError as error:
                if was_up and pq.PGconn.ping(conninfo) == pq.Ping.OK:
                    raise DatabaseUnusable(one_line(error)) from None
                if not retry.pause(error):
                    raise DatabaseAway(one_line(error)) from None
        return bool(int(slots))
