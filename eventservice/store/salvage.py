"""Reading all that is left of a damaged store's folder, without LMDB and without changing anything."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from eventservice.errors import CommandError, Damaged
from eventservice.store import datafile, journal, pages, status
from eventservice.store.datafile import (
    END_MARK_KEY,
    GENERATION_KEY,
    DamageError,
    Row,
    decode_end_mark,
    decode_generation,
)
from eventservice.store.format import FORMAT_KEY, unseal
from eventservice.store.pages import LEAF, Meta, Page, Tree

MAY_BE_LOST = "the last commits may be lost, so events may be missing and consumed ones may return"


class Remains:
    """`rows` yields in no order, and may repeat a row. `problems` is complete once it has ended."""

    def __init__(self, folder: Path) -> None:
        self.problems: list[str] = []
        self._folder = folder
        self._status = status.Status(bytearray(self._read(status.FILE_NAME).ljust(status.SIZE, b"\0")))
        self._sealed = (folder / journal.FILE_NAME).exists() or any(self._status.position)

    def _read(self, name: str) -> bytes:
        with suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
            size = file.seek(0, 2)
            blocks = range(0, size, 4096)  # so that a bad sector costs only its own block
            return b"".join(pages.read(file.fileno(), offset, 4096) for offset in blocks)[:size]
        return b""

    def rows(self) -> Iterator[Row]:
        path = self._folder / datafile.FILE_NAME
        if not path.is_file():
            raise CommandError(f"cannot read {path}: it is missing; restore a backup")
        with path.open("rb") as file:
            meta, generation = self._newest_meta(file.fileno())
            recent = self._replay(generation, Tree(file.fileno(), meta)) if self._sealed else {}
            tree = Tree(file.fileno(), meta)
            for number in self._live_leaves(tree):
                for key, value in self._rows_of(tree, tree.page(number)):
                    if key not in recent and not key.startswith(FORMAT_KEY):
                        yield key, value
            self.problems += tree.problems
        yield from ((key, value) for key, value in recent.items() if value is not None)

    def _newest_meta(self, file: int) -> tuple[Meta, int]:
        """With its generation. The status file's copy has a checksum, so it is preferred unless it is old."""
        metas = pages.read_metas(file)
        generations = [self._generation_in(Tree(file, meta)) for meta in metas]
        known, record = self._status.meta
        if record and not any(generation > known for generation in generations):
            return Meta.decode(record), known
        if not metas:
            raise CommandError(
                f"nothing can be read in {self._folder}: it has no meta page; restore a backup"
            )
        if any(generations):
            self._sealed = True
            return metas[generations.index(max(generations))], max(generations)
        if Tree(file, metas[0]).value_of(FORMAT_KEY) == b"1":
            self._sealed = False
        return metas[0], journal.first_generation(self._read(journal.FILE_NAME))

    def _generation_in(self, tree: Tree) -> int:
        with suppress(DamageError):
            return decode_generation(tree.value_of(GENERATION_KEY))
        return 0

    def _replay(self, generation: int, tree: Tree) -> dict[bytes, bytes | None]:
        known, synced = self._status.position
        content, mark = self._read(journal.FILE_NAME), None
        with suppress(DamageError):
            mark = decode_end_mark(tree.value_of(END_MARK_KEY))
        replay = journal.replay(content, generation, synced * (known == generation))
        doubts = [
            not (self._folder / journal.FILE_NAME).exists() and "its journal is missing",
            mark and mark.fault_in(content),
            replay.lost and f"{replay.lost} rows of the journal cannot be read",
            replay.torn and "its journal's last commit is incomplete, from a crash or from damage",
            known != generation and mark != journal.UNUSED and "its status file is missing or out of date",
        ]
        if doubt := next(filter(None, doubts), None):
            self.problems.append(f"{doubt}; {'it held no commit' if mark == journal.UNUSED else MAY_BE_LOST}")
        return replay.rows

    @staticmethod
    def _live_leaves(tree: Tree) -> list[int]:
        reached = [(page.number, len(page.nodes)) for page in tree.leaves()]
        if (found := sum(count for _, count in reached)) != tree.meta.entries:
            tree.problems.append(f"its pages lead to {found} of its {tree.meta.entries} rows")
        problems = len(tree.problems)
        free = tree.free_pages() if problems else set()
        if not problems or len(tree.problems) > problems:  # free pages hold old rows, which must not return
            return [number for number, _ in reached]
        # A damaged branch hides sound leaves. They are the pages that are neither reached nor free.
        others = range(2, min(tree.meta.last_page + 1, tree.file_pages))
        hidden = [n for n in others if n not in tree.visited and n not in free and tree.page(n).kind == LEAF]
        return [number for number, _ in reached if number not in free] + hidden

    def _rows_of(self, tree: Tree, page: Page) -> list[Row]:
        if not self._sealed:
            return [(node.key, tree.value(page, node)) for node in page.nodes]

        def rows_at(nodes: list[pages.Node]) -> list[Row]:
            return [(node.key, unseal(node.key, tree.value(page, node))) for node in nodes]

        if page.nodes:
            return rows_at(page.nodes)
        # Either the offsets or the nodes are damaged. Only the checksums can tell which rows are real.
        offsets, nodes = page.offsets(), page.packed_nodes()
        packed, by_offset = (
            [row for row in rows_at(each) if not isinstance(row[1], Damaged)]
            for each in (nodes, list(filter(None, map(page.node_at, set(offsets)))))
        )
        all_packed = nodes and nodes[-1].end == len(page.content) and len(packed) == len(nodes)
        return packed if all_packed and len(by_offset) < len(offsets) else max(packed, by_offset, key=len)
