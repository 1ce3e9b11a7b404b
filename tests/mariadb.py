"""A private MariaDB server on a free port of the loopback interface."""

import getpass
import shutil
import subprocess
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

import pymysql

from tests.harness import free_port, require, wait_until
from tests.postgres import PASSWORD, USER

SERVER = "/usr/sbin/mariadbd"


class MariaDB:
    """`with MariaDB(setting=value) as server:` starts it, and removes it afterwards."""

    def __init__(self, within=None, **settings):
        require(SERVER, "mariadb-install-db")
        self.port = free_port()
        self.process = None
        self.folder = Path(tempfile.mkdtemp(prefix="es-mariadb-", dir=within))
        self._numbers = count(1)
        settings = {
            "user": getpass.getuser(),
            "datadir": self.folder / "data",
            "tmpdir": self.folder,
            "innodb_log_file_size": "16M",
            **settings,
        }
        self._options = ["--no-defaults", *(f"--{name}={value}" for name, value in settings.items())]

    def start(self):
        if self.process and self.process.poll() is None:
            return self
        account = self.folder / "account.sql"
        if not account.exists():
            install = ["mariadb-install-db", *self._options, "--skip-test-db", "--skip-name-resolve"]
            subprocess.run(install, check=True, capture_output=True)
            account.write_text(f"grant all on *.* to {USER} identified by '{PASSWORD}' with grant option;\n")
        places = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.folder}/socket"]
        command = [SERVER, *self._options, *places, "--skip-name-resolve", f"--init-file={account}"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._answers, 60, f"MariaDB to start; see {self.folder}/log")
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            self.connect().close()
        except pymysql.OperationalError:
            return False
        return True

    def connect(self, database=None):
        return pymysql.connect(
            host="127.0.0.1", port=self.port, user=USER, password=PASSWORD, database=database
        )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def new_database(self):
        """Returns its URL."""
        name = f"test{next(self._numbers)}"
        with closing(self.connect()) as connection:
            connection.cursor().execute(f"create database {name}")
        return f"mariadb://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)
