"""A store in a database whose encoding is not UTF-8."""

import json

import pytest

from eventservice.client import connect
from tests.failover.nodes import Nodes
from tests.postgres import query


@pytest.fixture(params=["sql_ascii", "latin1"])
def nodes(request, cluster, tmp_path):
    query(cluster.url(), f"create database {request.param} encoding {request.param} template template0")
    nodes = Nodes(tmp_path, cluster.url(request.param))
    yield nodes
    nodes.kill()


def test_a_standby_starts_and_takes_over(pair):
    pair.a.make("g/注文", ptp=True)
    status = pair.lone.admin("status")
    assert (status["leader"], status["standbys"]) == (pair.a.address, [pair.b.address])
    found = []
    with connect(pair.address) as client:
        client.push("g/注文", "東京")
        pair.a.kill()
        client.process("g/注文", lambda event, _: found.append(event.data), "請求", limit=1)
    assert found == ["東京"]
    for name in ("本番", "試験"):
        pair.lone.run("esmkchnl", "-M", name, "-g", "g", "-c", name)
    assert [
        row["channel"] for row in json.loads(pair.lone.run("esmonitor", "-M", "本番", "--json").stdout)
    ] == ["本番"]
