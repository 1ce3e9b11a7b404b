"""Making files in a state folder. What root makes there goes to the folder's owner, who has to use it."""

import os
from contextlib import suppress
from pathlib import Path


def give_to_owner(path: Path, of: Path | None = None) -> None:
    """To the owner of `of`, or else of the folder that `path` is in. Only root can, or needs to."""
    if os.geteuid() == 0 and (owner := (of or path.parent).stat()).st_uid:
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def open_private(path: str | Path, flags: int) -> int:
    """Like os.open with O_CREAT and mode 0600. It can be the `opener` of `open`."""
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return os.open(path, flags, 0o600)
    give_to_owner(Path(path))
    return descriptor


def make_file(path: Path) -> None:
    """Unless it is there."""
    os.close(open_private(path, os.O_WRONLY))


def make_folder(path: Path) -> None:
    """Unless it is there."""
    with suppress(FileExistsError):
        path.mkdir(mode=0o700)
        give_to_owner(path)
