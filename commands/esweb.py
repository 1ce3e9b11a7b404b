"""Serve the HTTP API and the console."""

import importlib.util

import click

from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice.settings import NETWORKS, SETTINGS
from eventservice.web.console import sign_in
from eventservice_commands.shared.output import say
from eventservice_commands.shared.program import command

FILE = click.Path(exists=True, dir_okay=False)


@command(example="esweb\nesweb --host 0.0.0.0 --cert web.crt --key web.key --idl shop.idl", local=True)
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", metavar="PORT", default="11180", show_default=True, help="Port to listen on.")
@click.option("--cert", type=FILE, metavar="FILE", help="The TLS certificate and its chain, in PEM.")
@click.option("--key", type=FILE, metavar="FILE", help="The certificate's private key.")
@click.option(
    "--behind-proxy", "proxies", metavar="ADDRESSES", default="",
    help="Proxies at these addresses provide TLS, and name the client in X-Forwarded-For.",
)  # fmt: skip
@click.option("--idl", type=FILE, metavar="FILE", multiple=True, help="Types that a push may name.")
@click.option("--sign-in", "signs_in", is_flag=True, help="Only print the running esweb's sign-in address.")
def main(
    home: Home,
    host: str,
    port: str,
    cert: str | None,
    key: str | None,
    proxies: str,
    idl: tuple[str, ...],
    signs_in: bool,
) -> None:
    """Serve the HTTP API and the console, in the foreground. Beyond loopback it needs TLS."""
    if signs_in:
        for each in sign_in.addresses(home):
            say(each)
        return
    if not importlib.util.find_spec("fastapi"):
        raise CommandError("this needs FastAPI and uvicorn; install eventservice[web]")
    from eventservice.web.server import Options, WebServer

    address = SETTINGS["host"].kind.take("--host", host), SETTINGS["port"].kind.take("--port", port)
    options = Options(*address, cert or "", key or "", NETWORKS.take("--behind-proxy", proxies), idl)
    server = WebServer(home, options)
    say(f"Serving on {options.url}")
    say(f"To sign in to the console from this machine, open {server.sign_in_address}")
    server.run()


if __name__ == "__main__":
    main()
