"""Reading LMDB's pages without LMDB, which trusts them and can crash on a damaged one.

The file starts with two meta pages. The newer one names the roots of two B-trees: the rows, and the list of
free pages. A page has a header, then the offsets of its nodes; the nodes lie packed at the page's end.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

BRANCH, LEAF = 1, 2
PAGE_SIZES = (4096, 8192, 16384, 32768)
MAX_KEY_SIZE = 511

_MAGIC = 0xBEEFC0DE
_NO_PAGE = (1 << 64) - 1
_OVERFLOW = 1  # a leaf node's flag: it holds only the number of the page where its value starts
_PAGE = struct.Struct("=Q2xHHH")  # number, kind, end of the offsets, start of the nodes
_NODE = struct.Struct("=IHH")  # value size or child page, flags, key size
_META = struct.Struct("=I20xI36xQ32xQQQQ")


class Meta(NamedTuple):
    record: bytes
    magic: int
    page_size: int
    free_root: int
    entries: int
    root: int
    last_page: int
    transaction: int

    @classmethod
    def decode(cls, record: bytes) -> "Meta":
        return cls(record, *_META.unpack(record))


def read(file: int, offset: int, size: int) -> bytes:
    """Zeros stand in for what the disk cannot read."""
    with suppress(OSError, OverflowError):
        return os.pread(file, size, offset).ljust(size, b"\0")
    return bytes(size)


def read_metas(file: int) -> list[Meta]:
    """Those that are recognisable, the newest first."""
    metas = [Meta.decode(read(file, offset + _PAGE.size, _META.size)) for offset in (0, *PAGE_SIZES)]
    known = [meta for meta in metas if meta.magic == _MAGIC and meta.page_size in PAGE_SIZES]
    return sorted(known[:2], key=lambda meta: -meta.transaction)


class Node(NamedTuple):
    key: bytes
    size: int  # of the value; in a branch, the child's page number
    flags: int
    start: int  # offsets in the page
    end: int


class Page(NamedTuple):
    number: int
    content: bytes
    kind: int
    nodes: list[Node]  # empty if the page is malformed

    def node_at(self, offset: int, kind: int = LEAF) -> Node | None:
        if not _PAGE.size <= offset <= len(self.content) - _NODE.size:
            return None
        size, flags, key_size = _NODE.unpack_from(self.content, offset)
        key_end = offset + _NODE.size + key_size
        end = key_end + (0 if kind == BRANCH else 8 if flags else size)
        if end > len(self.content) or key_size > MAX_KEY_SIZE or flags > (kind == LEAF):
            return None
        return Node(self.content[key_end - key_size : key_end], size, flags, offset, end + end % 2)

    def offsets(self) -> list[int]:
        end = min(_PAGE.unpack_from(self.content)[2], len(self.content)) & ~1
        return list(memoryview(self.content)[_PAGE.size : end].cast("H"))

    def packed_nodes(self, kind: int = LEAF) -> list[Node]:
        """The nodes as they follow each other, found without their offsets."""
        nodes, offset = [], _PAGE.unpack_from(self.content)[3]
        while node := self.node_at(offset, kind):
            nodes.append(node)
            offset = node.end
        return nodes


class Tree:
    """The file as one meta record describes it. `problems` collects what is wrong with the pages read."""

    def __init__(self, file: int, meta: Meta) -> None:
        self.meta = meta
        self.problems: list[str] = []
        self.visited: set[int] = set()
        self._file = file
        self.file_pages = os.fstat(file).st_size // meta.page_size

    def page(self, number: int) -> Page:
        content = read(self._file, number * self.meta.page_size, self.meta.page_size)
        own_number, kind, _, _ = _PAGE.unpack_from(content)
        page = Page(number, content, kind if own_number == number else 0, [])
        if page.kind in (BRANCH, LEAF):
            packed, offsets = {node.start: node for node in page.packed_nodes(kind)}, page.offsets()
            if packed and sorted(offsets) == list(packed) and packed[max(packed)].end == len(content):
                page.nodes.extend(packed[offset] for offset in offsets)
        return page

    def value(self, page: Page, node: Node) -> bytes:
        start = node.start + _NODE.size + len(node.key)
        if node.flags != _OVERFLOW:
            return page.content[start : start + node.size]
        (first,) = struct.unpack_from("=Q", page.content, start)
        if node.size > (self.file_pages - first) * self.meta.page_size:
            return b""
        return read(self._file, first * self.meta.page_size + _PAGE.size, node.size)

    def leaves(self, start: bytes = b"", stop: bytes | None = None) -> Iterator[Page]:
        """The leaves that may hold keys from `start` up to `stop`, and the malformed pages on the way."""
        stack: list[tuple[int, bytes, bytes | None]] = [(self.meta.root, b"", None)]
        while stack:
            number, low, high = stack.pop()
            if (high is not None and high <= start) or (stop is not None and low >= stop):
                continue
            if not (page := self._visit(number)):
                continue
            keys = [node.key for node in page.nodes[page.kind == BRANCH :]]  # a branch's first key is unused
            bounded = keys if high is None else [*keys, high]
            if keys and (keys[0] < low or any(a >= b for a, b in pairwise(bounded))):
                self.problems.append(f"the keys of page {number} are out of order")
            if page.kind == BRANCH and page.nodes:
                children = zip((node.size for node in page.nodes), [low, *keys], [*keys, high], strict=True)
                stack += reversed(list(children))
            else:
                yield page

    def value_of(self, key: bytes) -> bytes:
        """Empty if it cannot be found."""
        nodes = ((page, node) for page in self.leaves(key, key + b"\0") for node in page.nodes)
        return next((self.value(page, node) for page, node in nodes if node.key == key), b"")

    def free_pages(self) -> set[int]:
        free: set[int] = set()
        stack = [self.meta.free_root]
        while stack:
            page = self._visit(stack.pop())
            for node in page.nodes if page else ():
                assert page
                if page.kind == BRANCH:
                    stack.append(node.size)
                else:  # a count, then that many page numbers
                    record = self.value(page, node)
                    free.update(memoryview(record)[8 : len(record) & ~7].cast("Q"))
        return free

    def _visit(self, number: int) -> Page | None:
        if number == _NO_PAGE:
            return None
        if number in self.visited:
            self.problems.append(f"page {number} is referred to twice")
            return None
        self.visited.add(number)
        page = self.page(number)
        if not page.nodes:
            self.problems.append(f"page {number} is malformed")
        return page
