"""Bringing the rows of formats 1 and 2 to format 3, in place.

An engine that opens an older store raises its format version and writes UNMIGRATED_KEY, in one commit. A copy
of an older store gets that row too. Each write here then replaces some old rows with new ones, which have
other keys. So whatever old rows are left are the work that remains, and a crash loses nothing.
"""

from eventservice import log
from eventservice.core.schema import UNMIGRATED_KEY, Store
from eventservice.errors import Cause, CommandError, Refused


def migrate(store: Store) -> None:
    if store.get_many([UNMIGRATED_KEY]) == [None]:
        return
    from eventservice.maintenance.migration.steps import convert

    log.info("store_migrating")
    try:
        convert(store)
    except Refused as refusal:
        if refusal.cause not in (Cause.DISK_FULL, Cause.WRITE_FAILED):
            raise
        raise CommandError(
            f"cannot finish migrating the store: {refusal.cause.meaning}; "
            "nothing is lost, so mend that and try again"
        ) from refusal
    log.info("store_migrated")
