"""Bringing the rows of an older format to the current one."""

from eventservice.core.schema import Store


def migrate(store: Store) -> None:
    pass
