"""The rows of clients that have left memory, so that their references still mean something."""

from collections.abc import Sequence

from eventservice.core.channel.channel import Channel
from eventservice.core.clients.admins import FORGET_SECONDS
from eventservice.core.records import ProxyRecord, new_key
from eventservice.core.schema import Rows, end_of, is_sound, rows_under
from eventservice.errors import Cause, Refused


class DormantRows:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._prefix = channel.keys.dormant("")

    def rows_for(self, records: Sequence[ProxyRecord]) -> Rows:
        """With deletions of rows that are too old, from a random sample of eight for each that is added."""
        channel, wall, count = self._channel, self._channel.runtime.wall(), 8 * len(records)
        anywhere = channel.keys.dormant(new_key(channel.record))
        sample = channel.store.scan(anywhere, end_of(self._prefix), count) if count else []
        sample += (
            channel.store.scan(self._prefix, anywhere, count - len(sample)) if len(sample) < count else []
        )
        rows: Rows = {
            key: None
            for key, row in sample
            if is_sound(row) and 0 < ProxyRecord.decode(row).dormant_since <= wall - FORGET_SECONDS
        }
        return rows | {channel.keys.dormant(r.key): r.changed(dormant_since=wall).encode() for r in records}

    def write(self, rows: Rows, records: Rows, *, new_id: bool = False) -> None:
        self._channel.save_parts(rows | records, new_id=new_id)
        if not self._channel.persistent:
            self._channel.store.write(rows, grows=False)

    def find(self, key: str) -> ProxyRecord:
        (row,) = self._channel.store.get_many([self._channel.keys.dormant(key[:100])])
        if not is_sound(row):
            if row is not None:
                self._channel.report_damage("a dormant client")
            raise Refused(Cause.NO_SUCH_OBJECT)
        return ProxyRecord.decode(row).changed(dormant_since=0)

    def all(self) -> list[ProxyRecord]:
        return [
            ProxyRecord.decode(row)
            for _, row in rows_under(self._channel.store, self._prefix)
            if is_sound(row)
        ]
