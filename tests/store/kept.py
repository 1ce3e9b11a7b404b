"""The stores that earlier releases left in a crash, each in a folder with the program that made it."""

import gzip
import json
import struct
from contextlib import contextmanager
from pathlib import Path

import psycopg

from eventservice.stubs import ES
from tests.harness import Service, orb
from tests.store.keeping import hold_dead_port


def kept_folder(version):
    return Path(__file__).parent / f"format{version}"


def unpack(version, folder, url=""):
    """Puts the kept store into a new state folder, or into the empty database at `url`."""
    dump = kept_folder(version) / "postgres.sql.gz"
    if url:
        with psycopg.connect(url) as connection:
            connection.execute(gzip.decompress(dump.read_bytes()))
    else:
        (folder / "store").mkdir(parents=True)
        for file in set(dump.parent.glob("*.gz")) - {dump}:
            (folder / "store" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))


class OldSystem:
    def __init__(self, version, folder, url):
        unpack(version, folder, url)
        facts = json.loads((kept_folder(version) / "facts.json").read_text())
        self.facts = facts["postgres" if url else "lmdb"]
        self.service = Service(folder, url)

    @property
    def front(self):
        return self.service.object("EventService", ES.Service).full_reference()

    def saved(self, name):
        """A reference that a client saved, with only its port changed to this test's."""
        old, new = (b"127.0.0.1\0" + struct.pack("<H", p) for p in (self.facts["port"], self.service.port))
        reference = self.facts["references"][name]
        assert old.hex() in reference
        return orb().string_to_object(reference.replace(old.hex(), new.hex()))


@contextmanager
def old_system(version, folder, url):
    """Its service has not been started."""
    system = OldSystem(version, folder, url)
    try:
        with hold_dead_port():
            yield system
    finally:
        system.service.kill()
    assert "internal_error" not in system.service.log, system.service.log
