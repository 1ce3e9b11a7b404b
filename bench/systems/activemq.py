"""Debian's ActiveMQ, the JMS broker, with the client in jms/."""

import json
import os
import select
from collections.abc import Mapping
from subprocess import PIPE

from bench.row import Figures
from bench.stage import BUILD, PATIENCE, MeasurementError, Stage, build
from eventservice.proof.system import free_port

ACTIVEMQ = "ActiveMQ"
_LIBRARIES = "/usr/share/activemq/lib/*"
_JAVA = ("java", "-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-cp", f"{BUILD}:{_LIBRARIES}")


class ActiveMQ:
    """A broker and a client, each in its own JVM. `variables` are for the broker."""

    def __init__(self, stage: Stage, variables: Mapping[str, str]) -> None:
        for program in ("Broker", "Transfer"):
            build(f"{program}.class", f"CLASSPATH={_LIBRARIES}")
        port = free_port()
        stage.serve(port, *_JAVA, "Broker", port, stage.folder(), stdin=PIPE, env={**os.environ, **variables})
        self._client = stage.spawn(*_JAVA, "Transfer", port, stdin=PIPE, stdout=PIPE, stderr=PIPE)

    def warm_up(self, count: int, batch: int) -> None:
        for _ in range(4):
            self.transfer(count // 4, batch, PATIENCE)

    def transfer(self, count: int, batch: int, seconds: float) -> Figures:
        client = self._client
        assert client.stdout and client.stderr
        print(count, batch, seconds, file=client.stdin, flush=True)
        answered, _, _ = select.select([client.stdout], [], [], seconds + PATIENCE)
        if not answered or not (answer := client.stdout.readline()):
            client.kill()
            raise MeasurementError(f"the ActiveMQ client gave no answer: {client.stderr.read()}")
        figures: Figures = json.loads(answer)
        return figures
