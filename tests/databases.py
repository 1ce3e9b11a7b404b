"""The three kinds of database that a worker can write to without two-phase commit, behind one interface."""

import sqlite3
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psycopg
import pymysql

from tests.mariadb import MariaDB
from tests.postgres import Postgres

KINDS = ("sqlite", "mariadb", "postgres")


class SQLite:
    """It has no server: it dies with each worker."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._numbers = count(1)

    def new_database(self):
        return f"sqlite:///{self._folder}/test{next(self._numbers)}.db"

    def start(self):
        return self


@contextmanager
def server_of(kind, within=None):
    """With stock settings, except that "two-phase" is a PostgreSQL that can prepare."""
    if kind == "sqlite":
        with TemporaryDirectory(dir=within) as folder:
            yield SQLite(folder)
    elif kind == "mariadb":
        with MariaDB(within) as server:
            yield server
    else:
        with Postgres(within, max_prepared_transactions=10 * (kind == "two-phase")) as server:
            yield server


def open_url(url, **options):
    """A DB-API connection."""
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        return sqlite3.connect(parts.path[1:], **options)
    if parts.scheme == "postgresql":
        return psycopg.connect(url, **options)
    login = {"user": parts.username, "password": parts.password, "database": parts.path[1:]}
    return pymysql.connect(host=parts.hostname, port=parts.port, **login, **options)


def sql(url, *statements):
    """Runs and commits them, and returns the first column of the last one's result."""
    with closing(open_url(url)) as connection:
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        found = [row[0] for row in cursor.fetchall()] if cursor.description else None
        connection.commit()
        return found
