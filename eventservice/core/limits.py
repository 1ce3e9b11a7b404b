"""A channel's effective settings, in the form in which the core uses them."""

from eventservice.network import Network, networks
from eventservice.settings import Values


class Limits:
    def __init__(self, values: Values, *, durable: bool, max_clients: int) -> None:
        self.max_clients = max_clients  # of the whole group; 0 is no limit
        self.wtime: int = values["wtime"]
        self.ltrntime: int = values["ltrntime"]
        self.edmax: int = values["edmax"]
        self.ltime: int = values["ltime"]
        self.chkcon: bool = durable if values["chkcon"] == "auto" else values["chkcon"] == "yes"
        self.discon: bool = values["discon"] == "yes"
        self.edsize: int = values["edsize"]
        self.redeliver: int = values["redeliver"]
        self.backoff: float = values["backoff"]
        self.backoffmax: float = values["backoffmax"]
        self.contime: int = values["contime"]
        self.awaytime: int = values["awaytime"]
        self.calltime: int = values["calltime"]
        self.gtrnmax: int = values["gtrnmax"]
        self.retrytime: int = values["retrytime"]
        self.retrymax: int = values["retrymax"]
        self.keytime: int = values["keytime"]
        self.lonefilter: bool = values["lonefilter"] == "yes"
        self.keep: int = values["keep"] if values["keepsize"] else 0
        self.orderby: str = values["orderby"]
        self.supallow = networks(values["supallow"])
        self.conallow = networks(values["conallow"])

    def retry_wait(self, failures: int) -> float:
        return min(self.backoff * (1 << min(max(failures - 1, 0), 32)), self.backoffmax)

    def allowed(self, role: str) -> tuple[Network, ...]:
        return self.supallow if role == "supplier" else self.conallow
