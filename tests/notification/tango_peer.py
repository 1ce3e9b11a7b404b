"""A Tango device server, or with `client URL` its client. It runs on Debian's Python, which has PyTango."""

import sys
import threading

import tango


class Counter(tango.Device_3Impl):
    """A device of this age makes clients use notifd instead of ZeroMQ."""

    def __init__(self, device_class, name):
        super().__init__(device_class, name)
        self.set_change_event("count", True, False)

    def read_count(self, attribute):
        attribute.set_value(0)

    def send(self, count):
        self.push_change_event("count", count)


class CounterClass(tango.DeviceClass):
    attr_list = {"count": [[tango.DevLong, tango.SCALAR, tango.READ]]}  # noqa: RUF012
    cmd_list = {"send": [[tango.DevLong, ""], [tango.DevVoid, ""]]}  # noqa: RUF012


if sys.argv[1] == "client":
    device = tango.DeviceProxy(sys.argv[2])
    device.subscribe_event("count", tango.EventType.CHANGE_EVENT, lambda _: None)
    device.send(int(sys.argv[3]))
    print("ready", flush=True)
    threading.Event().wait()
else:
    server = tango.Util(["Counter", *sys.argv[1:]])
    server.add_class(CounterClass, Counter, "Counter")
    server.server_init()
    print("ready", flush=True)
    server.server_run()
