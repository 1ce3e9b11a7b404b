"""What other ORBs do with a message that is larger than they allow."""

from collections.abc import Iterable

MIN_MESSAGE_LIMIT = 8000  # bytes; no ORB refuses less


def may_be_too_large(payloads: Iterable[bytes]) -> bool:
    """An ORB refuses a message beyond its limit by closing the connection, and then answers again."""
    return sum(map(len, payloads)) > MIN_MESSAGE_LIMIT
