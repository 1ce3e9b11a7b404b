"""The library that applications import. docs/reference/python.md is its reference."""

from eventservice.client.errors import DatabaseUnusable, IncompleteHistory, can_start_over, is_timeout
from eventservice.client.events import Event, Structured
from eventservice.client.link import ORB_OPTIONS
from eventservice.client.outgoing import Keyed
from eventservice.client.proxies import Consumer, Supplier
from eventservice.client.service import Service, connect
from eventservice.client.transaction import Transaction
from eventservice.client.worker import Counts
from eventservice.errors import Fenced, NoSuchChannel

__all__ = [
    "ORB_OPTIONS",
    "Consumer",
    "Counts",
    "DatabaseUnusable",
    "Event",
    "Fenced",
    "IncompleteHistory",
    "Keyed",
    "NoSuchChannel",
    "Service",
    "Structured",
    "Supplier",
    "Transaction",
    "can_start_over",
    "connect",
    "is_timeout",
]
