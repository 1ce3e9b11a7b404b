"""The numbered events of a trial, and the count of what became of them."""

import hashlib
import zlib
from dataclasses import dataclass


def order(number: int) -> str:
    """About 80 bytes that can be checked, so that a damaged event is not counted as delivered."""
    return f"order {number} {hashlib.sha256(str(number).encode()).hexdigest()}"


def order_key(number: int, keys: int) -> int:
    """Scattered, so that orders of one key are sometimes neighbours however many keys there are."""
    return zlib.crc32(str(number // 2).encode()) % keys


def invoice(order: str) -> str:
    """The worker's job."""
    return f"invoice for {order}"


def number_in(order: str) -> int:
    return int(order.split()[1])


@dataclass(frozen=True)
class Tally:
    delivered: int  # orders with at least one invoice
    lost: int  # orders with none, and not among the dead letters
    duplicated: int  # invoices beyond an order's first
    damaged: int  # whatever is not the invoice for an order that was sent

    @property
    def exact(self) -> bool:
        return not (self.lost or self.duplicated or self.damaged)


class InvoiceCounter:
    """Orders 1 to `sent` went in. Add all that came out."""

    def __init__(self, sent: int) -> None:
        self._sent = sent
        self._seen = bytearray(sent + 1)
        self._duplicated = self._damaged = 0

    def add(self, data: object) -> None:
        number = _invoiced(data)
        if 1 <= number <= self._sent:
            self._duplicated += self._seen[number]
            self._seen[number] = 1
        else:
            self._damaged += 1

    def tally(self, dead: int) -> Tally:
        delivered = sum(self._seen)
        return Tally(delivered, max(self._sent - delivered - dead, 0), self._duplicated, self._damaged)


class OrderCounter:
    """Add the invoices in the order of their commits."""

    def __init__(self, keys: int) -> None:
        self.out_of_order = 0  # invoices that came after a later one of their key
        self._keys = keys
        self._highest: dict[int, int] = {}

    def add(self, data: object) -> None:
        if number := _invoiced(data):
            key = order_key(number, self._keys)
            self.out_of_order += number < self._highest.get(key, 0)
            self._highest[key] = max(number, self._highest.get(key, 0))


def _invoiced(data: object) -> int:
    """The number of the order that this is the invoice for, or 0."""
    try:
        number = number_in(str(data).removeprefix(invoice("")))
    except (IndexError, ValueError):
        return 0
    return number if data == invoice(order(number)) else 0
