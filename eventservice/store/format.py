"""The store's format version, and the checksum that every stored value carries.

Format 1 stored values as they are. Format 2 appends a CRC-32 of the key and the value, and puts a journal
in front of LMDB. Format 3 changes the rows: an engine that opens an older store only marks it as unmigrated,
and maintenance/migration does the rest. To change the format again: raise FORMAT_VERSION, extend that, and
keep a store that the older release wrote under tests/store/.
"""

from zlib_ng.zlib_ng import crc32  # six times as fast as zlib's, with the same result

from eventservice.errors import DAMAGE_CURE, CommandError, Damaged

FORMAT_VERSION = 3
# ASCII digits with no checksum, so that every release can read it. Stores hide keys that start with this.
FORMAT_KEY = b"format"
FORMAT_VALUE = b"%d" % FORMAT_VERSION

CHECKSUM_SIZE = 4


def check_format(stored: bytes) -> int:
    """The version that the value of FORMAT_KEY names. Raises unless this release can read it."""
    if not stored.isdigit() or not int(stored):
        raise CommandError(f"the store is damaged or is not an event store; {DAMAGE_CURE}")
    if int(stored) > FORMAT_VERSION:
        raise CommandError(
            f"the store has format {int(stored)} and this release reads up to {FORMAT_VERSION}; "
            "upgrade eventservice"
        )
    return int(stored)


def checksum(key: bytes, value: bytes) -> bytes:
    return crc32(value, crc32(key)).to_bytes(CHECKSUM_SIZE)


def seal(key: bytes, value: bytes) -> bytes:
    """The value as it is stored. A damaged one gets a wrong checksum, so that a copy of it is damaged too."""
    return value + checksum(b"" if type(value) is Damaged else key, value)


def unseal(key: bytes, stored: bytes) -> bytes:
    value = stored[:-CHECKSUM_SIZE]
    return value if checksum(key, value) == stored[-CHECKSUM_SIZE:] else Damaged(value)
