"""References that are the same whether the service runs or not."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventservice.admin.access import AdminCalls


def reference_of(admin: "AdminCalls", path: str, subscription: str | None = None) -> str:
    if not admin.status()["running"]:
        _start_orb_as_the_service_would(admin)
    return admin.reference(path=path, subscription=subscription)


def _start_orb_as_the_service_would(admin: "AdminCalls") -> None:
    """It publishes the service's address but listens on a free port, since the service's may be in use."""
    from eventservice.corba.orb import published_addresses, start_orb

    settings = {name: entry["value"] for name, entry in admin.settings().items()}
    host, port = settings["host"], settings["port"]
    holds_events = any(row["queued"] or row["dead"] for row in admin.channels())
    codeset = admin.status()["codeset"] if holds_events else settings["codeset"]
    if published := published_addresses(host, port, settings["publish"]):
        start_orb("127.0.0.1", 0, published, codeset)
    else:  # the ORB chooses one of the machine's addresses
        start_orb(host, 0, [f":{port}"], codeset)
