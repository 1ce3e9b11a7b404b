"""Room for events, in bytes. It is reserved at the push, so that no commit fails later for lack of it."""

from dataclasses import dataclass

ROW_BYTES = 100  # charged on disk for a delivery or a remembered key; part of the store's format
MAX_IN_MEMORY = 1 << 30  # bytes of volatile events
NEARLY_FULL = 0.8
HEADROOM_PER_MIB = 1024  # bytes


@dataclass(slots=True, eq=False)
class Quota:
    """An event is charged its payload and `event_bytes`, and `row_bytes` for each delivery and key."""

    event_bytes: int
    row_bytes: int
    index_bytes: int  # for each index entry of a delivery
    limit: int = 0
    headroom: int = 0  # the part of the limit that pushes leave free
    used: int = 0
    reserved: int = 0  # for events that are not yet committed

    def set_limit(self, limit: int) -> None:
        """Links and workers may store more than they free. If pushes could take all, they would be stuck."""
        self.limit, self.headroom = limit, (limit >> 20) * HEADROOM_PER_MIB


def disk_quota() -> Quota:
    return Quota(event_bytes=0, row_bytes=ROW_BYTES, index_bytes=0)


def memory_quota() -> Quota:
    """The charges are what CPython's objects take, measured with tracemalloc."""
    return Quota(event_bytes=150, row_bytes=350, index_bytes=200)
