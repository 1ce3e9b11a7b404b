"""Who makes the call that an ORB's thread is serving."""

from eventservice.orb import requests


class OrbCaller:
    """Asking the ORB takes microseconds, and most calls never need the address."""

    __slots__ = ("_address", "arrived")

    def __init__(self, arrived: int) -> None:
        self.arrived = arrived
        self._address = ""

    @property
    def address(self) -> str:
        if not self._address and (request := requests.current_request()):
            self._address = request.peer
        return self._address

    def will_block(self) -> None:
        requests.watch_this_connection()
