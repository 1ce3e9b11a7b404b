"""A command that only reads migrates nothing, and root leaves nothing that the folder's owner cannot use."""

import os
import pwd

import pytest

from eventservice.home import Home
from tests.commands.shell import sh
from tests.harness import ENGINES, free_port
from tests.postgres import query
from tests.store.kept import unpack


def environment(stopped, folder, url=""):
    return {name: value for name, value in stopped.env.items() if name != "ES_STORE"} | {
        "ES_HOME": str(folder),
        **({"ES_STORE": url} if url else {}),
    }


def contents(folder, url):
    if url:
        return query(url, "select key || value from eventservice.rows_1 order by key")
    return {file.name: file.read_bytes() for file in (folder / "store").iterdir()}


@pytest.mark.parametrize("engine", ENGINES)
def test_an_older_store_is_migrated_by_the_first_change_and_by_no_reader(request, stopped, tmp_path, engine):
    url = request.getfixturevalue("cluster").new_database() if engine == "postgres" else ""
    unpack(1, old := tmp_path / "old", url)
    env, before = environment(stopped, old, url), contents(old, url)
    for line, expected in {
        "esmonitor": "orders",
        "esevent show shop/orders --dead": "poison",
        "esevent remove shop/orders --all --dry-run": "303",
        "essetcnf --export": "wtime",
        f"esbackup --verify {'' if url else old}": "310 queued events",
        f"esbackup {tmp_path}/copy": "Copied",
    }.items():
        assert expected in sh(stopped, line, env=env)
        assert contents(old, url) == before, line
        assert not Home(old).scratch.exists()
    sh(stopped, "essetcnf -s -wtime 9", env=env)
    assert contents(old, url) != before
    assert "wtime = 9" in sh(stopped, "essetcnf --export", env=env)


def test_restoring_an_older_backup_leaves_it_as_it_is(cluster, stopped, tmp_path):
    unpack(1, old := tmp_path / "old")
    before = contents(old, "")
    sh(stopped, f"esbackup --restore {old}", env=stopped.env | {"ES_STORE": cluster.new_database()})
    assert contents(old, "") == before


def test_the_copy_that_a_killed_reader_left_is_removed(stopped):
    for clear in (lambda: sh(stopped, "esmonitor"), stopped.start):
        (stopped.home.scratch / "store").mkdir(parents=True)
        clear()
        assert not stopped.home.scratch.exists()


@pytest.mark.parametrize("engine", ENGINES)
def test_all_that_root_makes_goes_to_the_folders_owner(request, stopped, tmp_path, engine):
    if os.geteuid():
        pytest.skip("only root can make files for another user")
    url = request.getfixturevalue("cluster").new_database() if engine == "postgres" else ""
    (folder := tmp_path / "owned").mkdir()
    unpack(1, folder, url)
    owner = pwd.getpwnam("nobody")
    for path in (folder, *folder.rglob("*")):
        os.chown(path, owner.pw_uid, owner.pw_gid)
    env = environment(stopped, folder, url)
    lines = ["esmonitor", "esevent remove shop/orders --dead --all", "esmkchnl -M two -g g -c c"]
    if not url:
        lines += [f"esbackup {tmp_path}/owned-copy", f"esbackup --salvage {folder} {tmp_path}/owned-salvaged"]
    try:
        for line in (*lines, f"esstart -M two --port {free_port()}"):
            sh(stopped, line, env=env)
            made = [path for top in tmp_path.glob("owned*") for path in (top, *top.rglob("*"))]
            assert [path for path in made if path.lstat().st_uid != owner.pw_uid] == [], line
    finally:
        sh(stopped, "esstop -M two", env=env)
