"""Reading a database URL so that no error can quote its password."""

import re
from typing import Any


def without_password(text: str) -> str:
    """For text that may quote a database URL or a connection string."""
    return re.sub(r"((?:postgres(?:ql)?|mysql|mariadb)(?:\+\w+)?:/+[^\s:@]*:|password=)\S+", r"\1...", text)


def check_password_is_quoted(url: str) -> None:
    """A driver would take the rest of such a password for the host or port, and name that when it fails."""
    if re.match(r"[\w+]+://[^/@]*[/@][^?]*@", url):
        raise ValueError("write any @ or / in the database URL's password as %40 or %2F")


def connection_options(url: str) -> dict[str, Any]:
    """Raises ValueError, with a text that is safe to show."""
    from psycopg import Error, conninfo  # an optional extra, and slow to import

    check_password_is_quoted(url)
    try:
        options = conninfo.conninfo_to_dict(url)
    except (Error, UnicodeError):
        raise ValueError("that is no database URL; write postgresql://USER@HOST:PORT/NAME") from None
    if str(options.get("port", "")).strip("0123456789,"):  # with the host left out, that is the password
        raise ValueError("the database URL's port is not a number; write USER:PASSWORD@HOST:PORT")
    if any("password=" in str(value).lower() for value in options.values()):
        raise ValueError("the database URL's password is out of place; write USER:PASSWORD@HOST:PORT")
    return options
