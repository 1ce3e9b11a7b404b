"""The one table of what each route and each admin call needs. What is not here cannot be reached."""

from collections.abc import Callable
from typing import Any, NamedTuple

from eventservice.link_targets import PREFIX
from eventservice.web.holders import ANY_NAME, Holder, Right

Json = dict[str, Any]


class Rule(NamedTuple):
    """A call must stay within the token's channels. One that names none is about all of them."""

    right: Right
    narrow: Callable[[Holder, Any], Any] | None = None  # lets it be about more, by cutting its result down
    subscription: str = ""  # the argument that names one, if a token for some subscriptions may make it
    own: Callable[[Holder, Any], Any] | None = None  # cuts its result down for such a token

    def shown(self, holder: Holder, result: Any) -> Any:
        if self.narrow and holder.channels:
            result = self.narrow(holder, result)
        return self.own(holder, result) if self.own and holder.subscriptions else result


def _whole(_: Holder, result: Any) -> Any:
    """For facts about the service itself, which say nothing of any channel."""
    return result


def _channels(holder: Holder, rows: list[Json]) -> list[Json]:
    return [row for row in rows if holder.covers(f"{row['group']}/{row['channel']}")]


def _paths(holder: Holder, paths: list[str]) -> list[str]:
    return list(filter(holder.covers, paths))


def _by_path(holder: Holder, found: Json) -> Json:
    return {path: each for path, each in found.items() if holder.covers(path)}


def _rows(holder: Holder, rows: list[Json]) -> list[Json]:
    """Those that say which channels they are about, and are about no others."""
    return [row for row in rows if all(map(holder.covers, row.get("channels") or [row.get("channel", "")]))]


def _links(holder: Holder, rows: list[Json]) -> list[Json]:
    return [row for row in rows if holder.covers(row["from"])]


def _lists_of_rows(holder: Holder, lists: dict[str, list[Json]]) -> dict[str, list[Json]]:
    return {name: _rows(holder, rows) for name, rows in lists.items()}


# A token for some subscriptions sees a channel's totals, and nothing of its other subscriptions.


def _own_channels(_: Holder, rows: list[Json]) -> list[Json]:
    unnamed: Json = {"holder": "a backlog holds the room", "cures": [], "subscription": None}
    return [
        row
        | {"absent": None, "absent_backlog": None, "pressure": row["pressure"] and row["pressure"] | unnamed}
        for row in rows
    ]


def _own_subscriptions(holder: Holder, rows: list[Json]) -> list[Json]:
    return [row for row in rows if row["name"] in holder.subscriptions]


def _own_clients(holder: Holder, rows: list[Json]) -> list[Json]:
    ids = {row["id"] for row in rows if row["subscription"] in holder.subscriptions}
    return [row for row in rows if row["role"] == "supplier" or (row["member_of"] or row["id"]) in ids]


def _own_links(holder: Holder, rows: list[Json]) -> list[Json]:
    return [row for row in rows if PREFIX + row["name"] in holder.subscriptions]


def _no_rows(_: Holder, lists: dict[str, list[Json]]) -> dict[str, list[Json]]:
    """A transaction does not say whose subscription it reads."""
    return {name: [] for name in lists}


CALLS = {
    "status": Rule(Right.ANY, _whole),
    "channels": Rule(Right.VIEW, _channels, own=_own_channels),
    "clients": Rule(Right.VIEW, own=_own_clients),
    "object_key": Rule(Right.VIEW, subscription="name"),
    "paths": Rule(Right.VIEW, _paths),
    "reference": Rule(Right.VIEW, subscription="subscription"),
    "settings": Rule(Right.VIEW, _whole),
    "subscriptions": Rule(Right.VIEW, _rows, own=_own_subscriptions),
    "transactions": Rule(Right.VIEW, _lists_of_rows, own=_no_rows),
    "survey": Rule(Right.VIEW, _by_path),
    "some_channels": Rule(Right.VIEW, _channels, own=_own_channels),
    "find_events": Rule(Right.OPERATE),
    "event_fates": Rule(Right.OPERATE),
    "stream_events": Rule(Right.OPERATE),
    "redo_events": Rule(Right.OPERATE),
    "replay_events": Rule(Right.OPERATE),
    "move_events": Rule(Right.OPERATE),
    "copy_events": Rule(Right.OPERATE),
    "end_job": Rule(Right.OPERATE),
    "add_subscription": Rule(Right.OPERATE, subscription="name"),
    "set_subscription": Rule(Right.OPERATE, subscription="name"),
    "remove_subscription": Rule(Right.OPERATE, subscription="name"),
    "reclaim": Rule(Right.OPERATE),
    "tidy": Rule(Right.OPERATE),
    "remove_events": Rule(Right.ADMIN),
    "make_channels": Rule(Right.ADMIN),
    "remove_channels": Rule(Right.ADMIN),
    "switch_channels": Rule(Right.ADMIN),
    "change_settings": Rule(Right.ADMIN),
    "reset_settings": Rule(Right.ADMIN),
    "export_configuration": Rule(Right.ADMIN),
    "import_configuration": Rule(Right.ADMIN),
    "make_independent": Rule(Right.ADMIN),
    "roll_back": Rule(Right.ADMIN),
    "commit_prepared": Rule(Right.ADMIN),
    "rollback_prepared": Rule(Right.ADMIN),
    "forget_heuristic": Rule(Right.ADMIN),
    "resolve": Rule(Right.ADMIN),
    "finish": Rule(Right.ADMIN),
    "tokens": Rule(Right.ADMIN),
    "add_token": Rule(Right.ADMIN),
    "remove_token": Rule(Right.ADMIN),
    "links": Rule(Right.VIEW, _links, own=_own_links),
    "pause_link": Rule(Right.OPERATE),
    "resume_link": Rule(Right.OPERATE),
    "add_link": Rule(Right.ADMIN),
    "set_link": Rule(Right.ADMIN),
    "remove_link": Rule(Right.ADMIN),
}

# A token must also cover the {group}/{channel} in a path.
ROUTES = {
    "GET /openapi.json": Right.PUBLIC,
    "GET /readyz": Right.PUBLIC,
    "HEAD /readyz": Right.PUBLIC,
    "POST /v1/channels/{group}/{channel}/events": Right.SUPPLY,
    "POST /v1/channels/{group}/{channel}/receive": Right.CONSUME,
    "POST /v1/receipts/{receipt}/commit": Right.CONSUME,  # and SUPPLY, for what it pushes
    "POST /v1/receipts/{receipt}/rollback": Right.CONSUME,
    "POST /v1/receipts/{receipt}/extend": Right.CONSUME,
    "POST /v1/channels/{group}/{channel}/inlets/{link}/open": Right.SUPPLY,
    "POST /v1/channels/{group}/{channel}/inlets/{link}/deliver": Right.SUPPLY,
    "GET /v1/channels/{group}/{channel}/stream": Right.CONSUME | Right.OPERATE,
    "GET /v1/channels/{group}/{channel}": Right.ANY,
    "GET /": Right.PUBLIC,
    "GET /console": Right.PUBLIC,
    "* /console/{rest:path}": Right.PUBLIC,  # needs a cookie instead, and what PAGES says
    "GET /v1/channels": Right.VIEW,
    **{f"POST /v1/admin/{name}": rule.right for name, rule in CALLS.items()},
}

# Under /console/. Only sign-in and static/ are open. What a page shows or does must also pass CALLS.
PAGES = {
    "": Right.VIEW,
    "channels": Right.VIEW,
    "channels/{group}/{channel}": Right.VIEW,
    "channels/{group}/{channel}/settings": Right.VIEW,
    "channels/{group}/{channel}/events": Right.OPERATE,
    "channels/{group}/{channel}/events/{event}": Right.OPERATE,
    "channels/{group}/{channel}/watch": Right.OPERATE,
    "channels/{group}/{channel}/push": Right.SUPPLY,
    "transactions": Right.VIEW,
    "links": Right.VIEW,
    "settings": Right.VIEW,
    "tokens": Right.ADMIN,
    "do/{action}": Right.OPERATE,
    "jobs/{verb}": Right.OPERATE,
    "running/{job}": Right.OPERATE,
    "sign-out": Right.ANY,
}


def _reach(arguments: Json) -> list[str]:
    """The channels that a call's arguments name. ANY_NAME stands for a whole group, or all groups."""
    group, names = arguments.get("group"), arguments.get("names") or [arguments.get("channel") or ANY_NAME]
    if arguments.get("max_clients") is not None:  # a setting of the group
        names = [ANY_NAME]
    paths = [f"{group}/{name}" for name in names] if group else []
    paths += [path for key in ("path", "to") if isinstance(path := arguments.get(key), str)]
    return paths or [ANY_NAME]


def check_call(holder: Holder, name: str, arguments: Json) -> Rule:
    """Raises a Problem unless the holder may make this call."""
    rule = CALLS[name]
    holder.require(rule.right)
    for path in _reach(arguments):
        is_listing = path == ANY_NAME if rule.narrow is _whole else path.split("/")[-1] in ("*", ANY_NAME)
        group = path.rpartition("/")[0]  # even an empty list would show that it exists
        if not (is_listing and rule.narrow and (not group or holder.covers_part_of(group))):
            holder.require(rule.right, path)
    if (named := arguments.get(rule.subscription)) is not None or rule.right & (Right.OPERATE | Right.ADMIN):
        holder.require_subscription(named)
    if arguments.get("addresses"):  # it would take over other consumers, or be told whose they are
        holder.require_subscription(None)
    return rule
