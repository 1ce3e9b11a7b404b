"""esbackup, between the engines."""

import os
import signal
import subprocess
from pathlib import Path

import psycopg

from tests.harness import BIN, Service, wait_until
from tests.postgres import PASSWORD, query

LOCKS = "select granted from pg_locks join pg_stat_activity using (pid) where datname = current_database()"


def contents(service):
    listing = service.listing(path="g/c", limit=10_000)
    return listing, service.ledger()["accepted"], service.admin("settings")["wtime"]


def fill(service, count):
    service.set(wtime=7)
    service.start().make(ptp=True)
    service.run("espush", "g/c", input="".join(f"{number} {'x' * 5000}\n" for number in range(count)))


def test_a_store_moves_between_engines_whole(stopped, cluster, tmp_path):
    fill(stopped, 600)
    stopped.stop()
    shared = Service(tmp_path / "shared", cluster.new_database())
    restore = "esbackup", "--restore", stopped.home.path
    assert "needs ES_STORE" in stopped.run(*restore, status=2).stderr
    assert "not empty" in shared.run(*restore, status=1).stderr  # it has a setting
    shared.run("essetcnf", "-r")
    shared.run(*restore)
    assert contents(shared) == contents(stopped)
    assert shared.admin("status")["store_id"] != stopped.admin("status")["store_id"]

    try:
        shared.start()
        assert "in use" in shared.run(*restore, status=1).stderr
        assert shared.run("espull", "g/c", "-n", "1").stdout.startswith("0 x")
        assert "599 queued events" in shared.run("esbackup", "--verify").stdout
        shared.run("esbackup", tmp_path / "copy")
    finally:
        shared.kill()
    shared.run("esbackup", "--verify", tmp_path / "copy")
    assert contents(Service(tmp_path / "copy")) == contents(shared)

    query(
        shared.home.database,
        "delete from eventservice.rows_1 where length(value) > 5000 and value like '%599 x%'",
    )
    assert "damaged" in shared.run("esbackup", "--verify", status=1).stderr


def test_a_restore_that_is_killed_leaves_nothing(stopped, cluster, tmp_path):
    fill(stopped, 10)
    stopped.stop()
    url = cluster.new_database()
    env = stopped.env | {"ES_STORE": url, "ES_HOME": str(tmp_path / "node")}
    assert "is empty" in stopped.run("esbackup", tmp_path / "copy", env=env, status=1).stderr
    with psycopg.connect(url) as obstacle:  # holds the restore up at one of its last rows
        obstacle.execute("insert into eventservice.rows_1 values ('rs', '')")
        restoring = subprocess.Popen([BIN / "esbackup", "--restore", stopped.home.path], env=env)
        wait_until(lambda: False in query(url, LOCKS))
        (child,) = Path(f"/proc/{restoring.pid}/task/{restoring.pid}/children").read_text().split()
        os.kill(int(child), signal.SIGKILL)
        assert restoring.wait(30) == 1
        obstacle.rollback()
    wait_until(lambda: not query(url, f"{LOCKS} and locktype = 'advisory'"))
    assert query(url, "select count(*) from eventservice.rows_1") == [0]
    stopped.run("esbackup", "--restore", stopped.home.path, env=env)


def test_a_url_in_place_of_the_folder_gets_the_copy(stopped, cluster, tmp_path):
    fill(stopped, 10)
    url = cluster.new_database()
    copied = stopped.run("esbackup", url)
    assert PASSWORD not in copied.stdout + copied.stderr
    assert "10 queued events" in stopped.run("esbackup", "--verify", url).stdout
    assert "not empty" in stopped.run("esbackup", url, status=1).stderr
    assert "takes a folder" in stopped.run("esbackup", "--restore", url, status=2).stderr
    stopped.stop()
    assert contents(Service(tmp_path / "shared", url)) == contents(stopped)
