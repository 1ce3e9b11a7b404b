"""A TCP relay in front of a service, which can hold or lose one call's request or reply."""

import socket
import threading
from contextlib import suppress


class Trap:
    def __init__(self, operation, on_reply, holds):
        self.pattern = operation.encode() + b"\0"
        self.on_reply = on_reply
        self.holds = holds
        self.sprung = threading.Event()
        self.released = threading.Event()

    def wait(self):
        assert self.sprung.wait(30), f"no call of {self.pattern}"

    def release(self):
        self.released.set()

    def cut(self):
        """Break the connection, and lose what is held."""
        self.holds = False
        self.release()

    def lets_through(self):
        self.sprung.set()
        return self.holds and self.released.wait(120) and self.holds


class Relay:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._traps = []
        self._sockets = [self._listener]
        self.requests = []
        _spawn(self._accept)

    def lose(self, operation, *, reply):
        """Break the connection at the next such call: before the service sees it, or after it answers."""
        self._traps.append(trap := Trap(operation, reply, holds=False))
        return trap

    def hold(self, operation, *, reply):
        """Keep the next such request, or its reply, until the trap is released."""
        self._traps.append(trap := Trap(operation, reply, holds=True))
        return trap

    def close(self):
        _end(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                awaited = []
                _spawn(self._carry, client, server, self._pass_request, awaited)
                _spawn(self._carry, server, client, self._pass_reply, awaited)

    def _carry(self, source, target, passes, awaited):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and passes(data, awaited):
                target.sendall(data)
        _end(source, target)

    def _pass_request(self, data, awaited):
        self.requests.append(data[:400])
        for trap in self._traps:
            if trap.pattern in data[:400]:
                self._traps.remove(trap)
                if not trap.on_reply:
                    return trap.lets_through()
                awaited.append(trap)
                break
        return True

    def _pass_reply(self, _data, awaited):
        return awaited.pop().lets_through() if awaited else True


def _spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
