"""The one table of settings. Options, validation, display, files and the reference page come from it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from eventservice.errors import UsageError
from eventservice.filters import compile_path
from eventservice.network import (
    MAX_PORT,
    is_loopback,
    is_wildcard,
    items,
    networks,
    parse_host,
    split_address,
)
from eventservice.times import Ambiguous, parse_duration

Values = dict[str, Any]  # setting name -> number or text, as parsed
UNSET = "default"
MAX_QUEUED = 10_000_000
MAX_QUOTA = 1 << 40


@dataclass(frozen=True)
class ValueType:
    accepts: str
    parse: Callable[[str], Any]  # raises ValueError

    def take(self, option: str, text: str) -> Any:
        try:
            return self.parse(text.strip())
        except Ambiguous as error:
            raise UsageError(f"{option}: {error}") from None
        except ValueError:
            raise UsageError(f"{option} takes {self.accepts}, not {text!r}") from None


def _number(low: int, high: int) -> ValueType:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError
        return int(text)

    return ValueType(f"{low}-{high}", parse)


def _duration(low: float, high: int) -> ValueType:
    """In whole seconds, unless `low` is a fraction."""
    whole = isinstance(low, int)

    def parse(text: str) -> float:
        seconds = parse_duration(text)
        # With no unit, "1.000" may be a thousand.
        if not low <= seconds <= high or (
            whole and (seconds % 1 or not re.fullmatch(r"\d+|.*[a-zA-Z]", text))
        ):
            raise ValueError
        return seconds if seconds % 1 else int(seconds)

    return ValueType(f"{low}-{high}{' whole' * whole} seconds, such as 90 or 5m", parse)


def _choice(*choices: str) -> ValueType:
    folded = [choice.lower() for choice in choices]
    return ValueType(", ".join(choices), lambda text: choices[folded.index(text.lower())])


def _size(low: int, high: int, accepts: str) -> ValueType:
    def parse(text: str) -> int:
        match = re.fullmatch(r"(\d{1,15}|\d{0,15}\.\d{1,9})\s*(?:([KMGT])(?:I?B)?|B|BYTES?)?", text.upper())
        if not match or ("." in match[1] and not match[2]):
            raise ValueError
        size = int(Decimal(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
        if not low <= size <= high or (not size and Decimal(match[1])):
            raise ValueError
        return size

    return ValueType(accepts, parse)


def _published(text: str) -> str:
    if any(is_wildcard(split_address(item)[0]) for item in items(text)):
        raise ValueError
    return ",".join(items(text))


def _listening(text: str) -> str:
    if text and split_address(text)[1] is None:
        raise ValueError
    return text


def _absolute(text: str) -> str:
    if text[:1] not in ("", "/") or not text.isprintable():
        raise ValueError
    return text


def _order_by(text: str) -> str:
    if text.lower() in ("", "all"):
        return text.lower()
    compile_path(text)
    return text


def _naming(text: str) -> str:
    if not re.fullmatch(r"|(corbaloc:|corbaname:|IOR:)[!-~]+", text):
        raise ValueError
    return text


_SECONDS = _duration(1, 1_000_000)
_WAIT = _duration(0.001, 1_000_000)
_YES_NO = _choice("yes", "no")
NETWORKS = ValueType(
    "addresses and networks, such as 192.0.2.7,198.51.100.0/24",
    lambda text: ",".join(map(str, networks(text))),
)
FILE = ValueType("a file's absolute path", _absolute)
FILES = ValueType(
    "absolute paths, with commas between", lambda text: ",".join(map(_absolute, text.split(",")))
)
MAX_EVENT_BYTES = 30_000_000

# What esmkchnl's flags take, on the command line and in a file.
PERSIST = _choice("all", "none")
FLAG = ValueType("true or false", lambda text: bool(("no", "false", "yes", "true").index(text.lower()) // 2))
MAX_CLIENTS = _number(0, 1_000_000)


@dataclass(frozen=True)
class Setting:
    name: str
    label: str
    unit: str
    default: int | str
    kind: ValueType
    help: str
    per_channel: bool = True
    needs_restart: bool = False

    def parse(self, text: str) -> Any:
        return self.kind.take(f"-{self.name}", text)


def _service(*row: Any, needs_restart: bool = False) -> Setting:
    name, label, unit, default, kind, text = row
    return Setting(name, label, unit, default, kind, text, per_channel=False, needs_restart=needs_restart)


# fmt: off
SETTINGS = {setting.name: setting for setting in (
    Setting("wtime", "wait time", "sec", 40, _SECONDS,
            "How long pull and pull_wait wait for an event."),
    Setting("ltrntime", "local tran timeout", "sec", 300, _SECONDS,
            "How long a transaction may stay open."),
    Setting("edmax", "maximum event data", "", 1_000_000, _number(1, MAX_QUEUED),
            "Most queued events in a channel."),
    Setting("ltime", "life time", "sec", 0, _duration(0, 1_000_000),
            "Age at which queued events expire, those already queued too; 0 is never."),
    Setting("chkcon", "check consumer", "", "auto", _choice("yes", "no", "auto"),
            "Refuse MultiCast events while there is no consumer; auto: persistent static channels do."),
    Setting("discon", "disconnect on removal", "", "yes", _YES_NO,
            "Call clients' disconnect operations when their channel is removed."),
    Setting("edsize", "maximum event size", "bytes", 2_000_000,
            _size(1, MAX_EVENT_BYTES, f"1-{MAX_EVENT_BYTES} bytes, such as 64K or 1.5M"),
            "Largest event, with its TypeCode. The default fits a stock omniORB client."),
    Setting("redeliver", "deliveries before dead letter", "", 10, _number(0, 1_000_000),
            "Failed deliveries after which an event becomes a dead letter; 0 is never."),
    Setting("backoff", "first retry wait", "sec", 1, _WAIT,
            "How long a failed delivery waits for its retry. The wait doubles with each failure."),
    Setting("backoffmax", "longest retry wait", "sec", 60, _WAIT,
            "The longest wait between retries, also while every delivery fails."),
    Setting("contime", "absent client timeout", "sec", 600, _SECONDS,
            "How long a client may be silent or unreachable before it counts as gone."),
    Setting("awaytime", "absent subscriber time", "sec", 7 * 86_400, _duration(0, 100_000_000),
            "How long the anonymous subscription of an absent consumer is kept; 0 is for ever."),
    Setting("calltime", "callback timeout", "sec", 60, _SECONDS,
            "How long the service waits for a client's push or try_pull to return."),
    Setting("gtrnmax", "maximum global transactions", "", 10_000, _number(1, 10_000),
            "Most open and prepared global transactions that use a channel."),
    Setting("retrytime", "recovery retry interval", "sec", 30, _SECONDS,
            "How often a prepared global transaction asks its coordinator for the outcome."),
    Setting("retrymax", "recovery retries", "", 60, _number(1, 1_000_000),
            "Times that it asks in vain before the log has an error. It goes on asking."),
    Setting("keytime", "key life time", "sec", 86_400, _duration(1, 100_000_000),
            "How long an event's key is remembered, and a silent session is kept."),
    Setting("lonefilter", "lone filter decides", "", "no", _YES_NO,
            "Under OR_OP, a filter on only the admin or only the proxy selects, as in omniNotify."),
    Setting("keep", "history time", "sec", 86_400, _duration(0, 100_000_000),
            "How long a persistent channel's events stay in history after they have ended; 0 is no history."),
    Setting("orderby", "order key", "", "", ValueType("all, or a path such as '$.customer'", _order_by),
            "The member that gives an event its order key, if its supplier gives none; all is strict order."),
    Setting("supallow", "allowed suppliers", "", "", NETWORKS,
            "Of the addresses that may call the service, those that may supply; empty is all of them."),
    Setting("conallow", "allowed consumers", "", "", NETWORKS,
            "Of the addresses that may call the service, those that may consume; empty is all of them."),
    _service("schmax", "maximum static channels", "", 10_000, _number(1, 10_000),
             "Most channels made by commands."),
    _service("dchmax", "maximum dynamic channels", "", 10_000, _number(1, 10_000),
             "Most channels made by factories."),
    _service("2pctime", "in-doubt warning time", "sec", 60, _SECONDS,
             "Warn of a database branch or prepared transaction that is unfinished after this long."),
    Setting("quota", "store quota", "bytes", 16 << 30, _size(1, MAX_QUOTA, "1-1T, such as 500M or 20G"),
            "Most bytes of stored events, dead letters and keys. A group's is for its channels together."),
    Setting("keepsize", "history size", "bytes", 1 << 30, _size(0, MAX_QUOTA, "0-1T, such as 500M or 20G"),
            "Most bytes of history, shared in the same way. The channel that has the most loses its oldest."),
    _service("allow", "allowed addresses", "", "", NETWORKS,
             "Who may call the service and be called back. Needed for a -host beyond loopback."),
    _service("host", "host", "", "127.0.0.1", ValueType("an IP address or host name", parse_host),
             "Address to listen on.", needs_restart=True),
    _service("port", "port", "", 11169, _number(1, MAX_PORT),
             "Port to listen on.", needs_restart=True),
    _service("publish", "published addresses", "", "",
             ValueType("HOST[:PORT],... with no wildcard", _published),
             "Addresses to put in references, if not the listening one.", needs_restart=True),
    _service("naming", "naming service", "", "", ValueType("a corbaloc:, corbaname: or IOR: URI", _naming),
             "Naming Service in which to bind channels and factories.", needs_restart=True),
    _service("codeset", "code set", "", "UTF-8", _choice("UTF-8", "ISO-8859-1"),
             "Native code set of char and string. It changes at the first start with no stored events.",
             needs_restart=True),
    _service("tuning", "process tuning", "", "yes", _YES_NO,
             "Pin a busy service to one core, and tune Python's and the C library's use of memory.",
             needs_restart=True),
    _service("http", "metrics address", "", "", ValueType("HOST:PORT", _listening),
             "Where to serve /metrics, /healthz and /readyz; empty is off.", needs_restart=True),
    _service("web", "HTTP API address", "", "", ValueType("HOST:PORT", _listening),
             "Where the service runs esweb; empty is off. Beyond loopback it needs -webcert or -webproxy."),
    _service("webcert", "HTTP API certificate", "", "", FILE, "As esweb --cert."),
    _service("webkey", "HTTP API key", "", "", FILE, "As esweb --key."),
    _service("webproxy", "HTTP API proxies", "", "", NETWORKS, "As esweb --behind-proxy."),
    _service("webidl", "HTTP API types", "", "", FILES, "As esweb --idl."),
)}
# fmt: on

# Interstage sizes its tables and thread pools with these. Ours grow on demand, so they are only checked.
NOT_NEEDED = {
    name: Setting(name, name, "", 1, kind, "Accepted and not needed.")
    for kind, names in (
        (_number(1, 10_000), "edinit"),
        (_duration(1, 600), "dtime"),
        (_number(1, 100), "sthinit sthmax conenum supenum"),
        (_number(1, 1000), "coninit conext supinit supext"),
    )
    for name in names.split()
} | {
    # These choose a behaviour. The values that ask for what the service does anyway are accepted.
    name: Setting(
        name, name, "", 1, replace(kind, accepts=f"{kind.accepts} ({why})"), "Accepted and not needed."
    )
    for name, kind, why in (
        ("type", _choice("none", "push", "pull", "mixed"), "every channel serves every model"),
        ("oneway", _choice("no"), "a push to a consumer always waits for its reply"),
        ("chksend", _YES_NO, "every push to a consumer is checked"),
        ("ptpstop", _choice("yes"), "a stop never waits for a consumer to connect"),
        ("blockade", _choice("no"), "only eschgblock blocks a channel"),
    )
}

DEFAULTS: Values = {name: setting.default for name, setting in SETTINGS.items()}


def updated(values: Values, texts: Mapping[str, str], *, per_channel: bool) -> Values:
    """`values` with the typed `texts` parsed and applied. Raises UsageError at the first bad one."""
    result = dict(values)
    for name, text in texts.items():
        if name in NOT_NEEDED:
            NOT_NEEDED[name].parse(text)
        elif name not in SETTINGS:
            raise UsageError(f"there is no setting -{name}; essetcnf --help lists them")
        elif per_channel and not SETTINGS[name].per_channel:
            raise UsageError(
                f"-{name} belongs to the whole service; set it with essetcnf, or under [service]"
            )
        elif text.strip().lower() == UNSET:
            result.pop(name, None)
        else:
            result[name] = SETTINGS[name].parse(text)
    return result


def check_exposure(values: Values) -> None:
    """Refuse to listen beyond this machine without a list of who may call."""
    host = values["host"]
    if not is_loopback(host) and not values["allow"]:
        raise UsageError(
            f"-host {host} is beyond loopback, so -allow must say who may call; set both at once"
        )
    if values["web"]:
        check_tls(
            split_address(values["web"])[0],
            *((f"-{n}", values[n]) for n in ("webcert", "webkey", "webproxy")),
        )


def check_tls(host: str, cert: tuple[str, str], key: tuple[str, str], proxies: tuple[str, str]) -> None:
    """For esweb. Each pair is an option's name and its value."""
    if bool(cert[1]) != bool(key[1]):
        raise UsageError(f"give both {cert[0]} and {key[0]}, or neither")
    if not (cert[1] or proxies[1] or is_loopback(host)):
        raise UsageError(
            f"{host} is beyond loopback, and tokens must not travel without TLS; "
            f"also give {cert[0]} and {key[0]}, or {proxies[0]} if a proxy provides TLS"
        )
