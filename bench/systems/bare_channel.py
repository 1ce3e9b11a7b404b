"""The least that a Python channel can do on this ORB: no limits, no ledger, no care for dead clients.

`python -m bench.systems.bare_channel PORT` serves one, and prints its reference.
"""

import subprocess
import sys
import threading
from queue import SimpleQueue
from typing import Any

from omniORB import CORBA

import eventservice.stubs  # noqa: F401
from bench.load import load
from bench.row import Figures
from bench.stage import Stage
from eventservice.proof.system import free_port

import CosEventChannelAdmin__POA as skeletons
import CosEventComm

BARE = "a bare Python channel"

_queues: list[SimpleQueue[Any]] = []


def measure_bare(mode: str, seconds: float, **options: object) -> Figures:
    with Stage(seconds) as stage:
        port = free_port()
        output = stage.spawn(sys.executable, "-m", __name__, port, stdout=subprocess.PIPE).stdout
        assert output
        return load(mode, seconds, channel=output.readline().strip(), **options)


def _servant(skeleton: type, **operations: Any) -> Any:
    return type(
        skeleton.__name__, (skeleton,), {name: staticmethod(run) for name, run in operations.items()}
    )()


def _ignore(*_: object) -> None:
    pass


def _push(event: Any) -> None:
    for queue in _queues:
        queue.put(event)


def _subscribe(consumer: Any) -> None:
    def deliver() -> None:
        while True:
            consumer.push(queue.get())

    _queues.append(queue := SimpleQueue[Any]())
    threading.Thread(target=deliver, daemon=True).start()


def _pull_supplier() -> Any:
    def pull() -> Any:
        if (event := queue.get()) is None:
            raise CosEventComm.Disconnected
        return event

    _queues.append(queue := SimpleQueue[Any]())
    operations = {"connect_pull_consumer": _ignore, "disconnect_pull_supplier": lambda: queue.put(None)}
    return _servant(skeletons.ProxyPullSupplier, pull=pull, **operations)._this()


def main(port: str) -> None:
    orb = CORBA.ORB_init(
        ["-ORBendPoint", f"giop:tcp:127.0.0.1:{port}", "-ORBmaxGIOPConnectionPerServer", "99"]
    )
    inlet = _servant(
        skeletons.ProxyPushConsumer,
        push=_push,
        connect_push_supplier=_ignore,
        disconnect_push_consumer=_ignore,
    )
    outlet = _servant(
        skeletons.ProxyPushSupplier, connect_push_consumer=_subscribe, disconnect_push_supplier=_ignore
    )
    suppliers = _servant(skeletons.SupplierAdmin, obtain_push_consumer=inlet._this)
    consumers = _servant(
        skeletons.ConsumerAdmin, obtain_push_supplier=outlet._this, obtain_pull_supplier=_pull_supplier
    )
    channel = _servant(skeletons.EventChannel, for_suppliers=suppliers._this, for_consumers=consumers._this)
    orb.resolve_initial_references("RootPOA").the_POAManager.activate()
    print(orb.object_to_string(channel._this()), flush=True)
    orb.run()


if __name__ == "__main__":
    main(sys.argv[1])
