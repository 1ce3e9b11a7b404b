"""Room for events, in bytes. It is reserved at the push, so that no commit fails later for lack of it."""

from dataclasses import dataclass

ROW_BYTES = 100  # part of the store's format
MAX_IN_MEMORY = 1 << 30  # bytes of volatile events
NEARLY_FULL = 0.8
HEADROOM_PER_MIB = 1024  # bytes
# While others have filled the service's quota, a channel may still hold this much, up to a tenth more in all.
OWN_SHARE, MAX_OWN_SHARE, OVERDRAFT = 0.05, 16 << 20, 1.1


@dataclass(frozen=True, slots=True)
class Charges:
    """What is charged besides an event's payload."""

    event: int
    row: int  # for a delivery that has a row of its own, or a remembered key
    index_entry: int


ON_DISK = Charges(ROW_BYTES, ROW_BYTES, 0)
IN_MEMORY = Charges(400, 350, 200)  # about what CPython's objects take


@dataclass(slots=True, eq=False)
class Quota:
    """Of the service, a group or a channel. It bounds the channels that it covers together."""

    limit: int = 0
    headroom: int = 0  # the part of the limit that pushes leave free
    used: int = 0
    reserved: int = 0  # for events that are not yet committed
    keepsize: int = 0
    history: int = 0  # bytes

    def set_limits(self, limit: int, keepsize: int) -> "Quota":
        """Links and workers may store more than they free. If pushes could take all, they would be stuck."""
        self.limit, self.headroom, self.keepsize = limit, (limit >> 20) * HEADROOM_PER_MIB, keepsize
        return self

    def crowds_history(self) -> bool:
        return self.history > self.keepsize or (self.history > 0 and self.history + self.used > self.limit)

    def spares(self, size: int) -> bool:
        """Whether a channel that would hold this much is within its own share."""
        share = min(self.limit * OWN_SHARE, MAX_OWN_SHARE)
        return size <= share and self.used + self.reserved <= self.limit * OVERDRAFT
