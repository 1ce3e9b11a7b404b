"""The engines behind `core.schema.Store`."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from eventservice.core.schema import Store
from eventservice.errors import CommandError
from eventservice.home import Home

if TYPE_CHECKING:
    from eventservice.store.lmdb import LmdbStore


class DurableStore(Store, Protocol):
    def snapshot(self) -> Iterator[tuple[bytes, bytes]]:
        """Every row as of one moment, in order, while writes go on."""

    def check_files(self) -> list[str]:
        """What is wrong with the structure that holds the rows. Writes wait meanwhile."""

    def erase_deleted_soon(self) -> None:
        """Have the rows deleted so far leave the files now, and not within the hour. This does no I/O."""

    def disk_bytes(self) -> int: ...

    def clock(self) -> dict[str, float]:
        """The name and time of a clock that whoever opens the store next is likely to share."""

    def close(self) -> None: ...


class Lease(Protocol):
    """The right to answer from memory, on a store that another node may take over."""

    valid_until: float  # on the monotonic clock


def open_store(home: Home, on_lost: Callable[[], None]) -> "LmdbStore":
    """The state folder's own. `on_lost` is called when it fails in a way that calls for loading it anew."""
    from eventservice.store.lmdb import LmdbStore

    if home.node_mark.exists():  # serving another store would tell clients that their proxies are gone
        raise CommandError(
            f"{home.path} is a node of a system in PostgreSQL; set ES_STORE, "
            f"or remove {home.node_mark} to use a store in this folder"
        )
    home.check_finished()
    return LmdbStore(home.store, on_lost)
