"""Who runs a command, and the log line for each change that they make."""

import json
import os
import pwd
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from eventservice import log
from eventservice.database_url import without_password
from eventservice.home import Home
from eventservice.link_targets import masked

Call = Callable[[str, dict[str, Any]], Any]  # an admin method's name, and its arguments
Operator = dict[str, str]  # user, sudo_user and host, as far as they are known

# Every other admin call counts as a change, so a new one is logged unless it is added here.
READ_ONLY = frozenset({
    "channels", "clients", "export_configuration", "own_status", "reference", "settings", "snapshot",
    "status", "stream_events", "transactions", "subscriptions", "paths", "object_key",
    "documents", "tokens",
    "admission", "activity", "end_wait", "read_log", "readiness",
    "relay_session", "session_outcome",  # a client's own work is no operator's change
    "survey", "some_channels", "find_events", "event_fates",
    "links", "link_runs", "link_details", "link_upstream",
    "link_reached", "link_rejected", "stop_link", "end_batch",  # a link's own work, and no operator's
    "end_job",  # the job's own call has been logged
})  # fmt: skip
# A document can be megabytes long, or hold a secret. A search may quote what is being erased.
UNLOGGED_ARGUMENTS = frozenset({"emit", "document", "job", "sha256", "secret", "ca", "containing"})
MAX_FIELD_LENGTH = 4000
# In a constraint: a path or a keyword, and else a string, a number or a bare word.
_CONSTRAINT_WORD = re.compile(
    r"""(\$[\w.\[\]]*|(?:and|or|not|in|exist|default)\b)|'(?:[^'\\]|\\.)*'?|"[^"]*"?|[\w.]+""",
    re.IGNORECASE | re.DOTALL,
)

# Set while the service answers a request, so that a standby relays it in the operator's name.
requester: ContextVar[Operator | None] = ContextVar("requester", default=None)


def user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def current_operator() -> Operator:
    return requester.get() or {
        "user": user_name(os.geteuid()),
        "sudo_user": os.environ.get("SUDO_USER", ""),
        "host": os.uname().nodename,
    }


def is_change(method: str, arguments: dict[str, Any]) -> bool:
    return method not in READ_ONLY and not arguments.get("dry_run")


def logged_call(call: Call, method: str, arguments: dict[str, Any], *, offline: Home | None = None) -> Any:
    """Make the call, and log it if it is a change. A command that has no service gives `offline`."""
    if not is_change(method, arguments):
        return call(method, arguments)
    write = partial(log_change, method, offline=offline)
    details = {name: value for name, value in arguments.items() if name not in UNLOGGED_ARGUMENTS}
    if where := details.get("where"):  # it may quote the very data that is being erased
        details["where"] = _CONSTRAINT_WORD.sub(lambda word: word[1] or "?", where)
    if "target" in details:  # a link's
        details["target"] = masked(str(details.get("target")))
    if method == "stop" or "emit" in arguments:  # the process may end before the call does
        write("begun", details)
    try:
        result = call(method, arguments)
    except BaseException:
        write("failed", {})  # refused values are arbitrary text, and could hold a secret
        raise
    if method != "stop":
        write("done", details | {"result": result})
    return result


def log_change(method: str, outcome: str, details: dict[str, Any], *, offline: Home | None = None) -> None:
    given = [*current_operator().items(), ("call", method), ("outcome", outcome), *details.items()]
    fields: dict[str, str] = {}
    for name, value in given:
        if value not in (None, "", [], (), {}):
            fields.setdefault(name, _text(value))
    if offline:
        log.append(offline.log, "admin_change", **fields)
    else:
        log.info("admin_change", **fields)


def _text(value: object) -> str:
    if isinstance(value, dict) and all(isinstance(item, str | int) for item in value.values()):
        text = " ".join(f"{name}={item}" for name, item in value.items())
    elif isinstance(value, list | tuple) and all(isinstance(item, str | int) for item in value):
        text = ",".join(map(str, value))
    else:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = without_password(text)
    return text if len(text) <= MAX_FIELD_LENGTH else f"{text[:MAX_FIELD_LENGTH]}..."
