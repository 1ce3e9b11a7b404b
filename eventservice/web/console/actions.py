"""The changes that are one admin call. Each is a form that says what it will do."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.datastructures import QueryParams
from starlette.responses import Response

from eventservice.tokens import hash_of, new_token
from eventservice.web.console import pages, words
from eventservice.web.console.events import conditions_of
from eventservice.web.console.visit import Field, Json, Visit
from eventservice.web.problems import Problem
from eventservice.web.rights import CALLS


@dataclass(frozen=True)
class Action:
    """Its texts may name the address's parameters, the form's fields, and what `look` finds."""

    call: str
    arguments: Callable[[Visit], Json]
    title: str
    about: str
    button: str
    done: str
    fields: tuple[Field, ...] = ()
    section: str = "channels"  # where it leads afterwards, unless it is about one channel
    danger: bool = False
    look: Callable[[Visit], Awaitable[dict[str, str]]] | None = None


def _texts(*names: str) -> Callable[[Visit], Json]:
    return lambda visit: {name: visit.text(name) for name in names}


def _named(*names: str) -> Callable[[Visit], Json]:
    """What the address names, exactly: a client may have put blanks around it."""
    return lambda visit: {name: visit.params.get(name, "") for name in names}


def _the_channel(visit: Visit) -> Json:
    group, _, name = visit.text("path").partition("/")
    return {"group": group, "names": [name]}


def _new_channel(visit: Visit) -> Json:
    if "/" not in visit.text("path"):
        raise Problem(400, "write the name as GROUP/CHANNEL, such as shop/orders")
    flags = {flag: flag in visit.form.getlist("flags") for flag in ("tran", "ots", "autodiscon")}
    kinds = {"ptp": visit.text("kind") != "multicast", "persistent": visit.text("persist") != "none"}
    return _the_channel(visit) | flags | kinds


def _doomed_channel(visit: Visit) -> Json:
    if visit.text("confirm") != visit.text("path"):
        raise Problem(400, f"to remove it, type its name exactly: {visit.text('path')}")
    return _the_channel(visit) | {"force": True}


async def _contents(visit: Visit) -> dict[str, str]:
    row = await visit.channel(visit.text("path"))
    counts = (("queued", "queued event"), ("dead_letters", "dead letter"), ("history", "event"))
    return {name: words.counted(row[name], noun) for name, noun in counts}


def _higher_limit(visit: Visit) -> Json:
    group, _, name = visit.text("path").partition("/")
    if visit.text("setting") not in ("edmax", "quota"):
        raise Problem(400, "only edmax and quota are raised here")
    texts = {visit.text("setting"): visit.text("value")}
    return {"texts": texts, "group": group, "channel": "" if name == "*" else name}


def _new_subscription(visit: Visit) -> Json:
    since = conditions_of(visit, "queued").get("since")
    return _texts("path", "name", "where", "addresses")(visit) | {
        "since": None if since is None else max(since, 1)
    }


async def _subscription(visit: Visit) -> dict[str, str]:
    for row in await visit.call("subscriptions", path=visit.text("path")):
        if row["name"] == visit.params.get("name", ""):
            return {"where": row["where"] or "", "addresses": row["from"] or ""}
    raise Problem(404, f"{visit.text('path')} has no subscription {visit.text('name')}")


def _edited(*names: str, of: tuple[str, ...]) -> Callable[[Visit], Json]:
    """Only what was edited: even an empty filter would declare a subscription that workers have made."""

    def arguments(visit: Visit) -> Json:
        edited = [name for name in names if visit.text(name) != visit.form.get(f"was-{name}", "")]
        return _named(*of)(visit) | _texts(*edited)(visit)

    return arguments


def _new_token(visit: Visit) -> Json:
    limits = {name: visit.text(name).replace(",", " ").split() for name in ("channels", "subscriptions")}
    return limits | {"name": visit.text("name"), "roles": visit.form.getlist("roles")}


async def _link(visit: Visit) -> dict[str, str]:
    for row in await visit.call("links"):
        if row["name"] == visit.text("name"):
            error = words.sentence(row["error"]) if row["error"] else ""
            queued = words.counted(row["queued"], "event")
            return {"queued": queued, "error": error, "target": row["to"], "where": row["where"] or ""}
    raise Problem(404, f"there is no link {visit.text('name')}")


WHERE = Field("where", "Filter", "Only the events that match. Empty is all of them.", "$.total > 100")
ADDRESSES = Field(
    "addresses", "Consumers' addresses",
    "Consumers from these addresses are attached to it, though they ask for the channel itself.",
    "192.0.2.0/24",
)  # fmt: skip
TARGET = Field(
    "target", "To", "A channel's corbaloc:, IOR: or https: address, or webhook:URL.",
    "corbaloc::hq.example:11169/shop/orders", required=True,
)  # fmt: skip
LAST_RESORT = "This is a last resort. Do it only if you know that its coordinator "

# fmt: off
ACTIONS = {
    "make-channel": Action(
        "make_channels", _new_channel, "Make a channel",
        "It starts at once. Its kind cannot be changed later.", "Make the channel",
        "The channel {path} is ready.",
        (
            Field("path", "Name", "Its group, a slash, and its own name.", "shop/orders", required=True),
            Field("kind", "Who gets an event", kind="radio", default="ptp", options=(
                ("ptp", "Point-To-Point", "One consumer. Events wait until there is one."),
                ("multicast", "MultiCast", "Every subscription."))),
            Field("persist", "Where events are kept", kind="radio", default="all", options=(
                ("all", "On disk", "They survive a restart."),
                ("none", "In memory", "They are lost at a restart, and there is no history."))),
            Field("flags", "Options", kind="checkbox", options=(
                ("tran", "Local transactions", "Point-To-Point on disk always has them."),
                ("ots", "Global transactions", "Pushes and pulls join their caller's OMG transaction."),
                ("autodiscon", "Disconnect automatically", "Reclaim a client whose connection fails."))),
        ),
    ),
    "remove-channel": Action(
        "remove_channels", _doomed_channel, "Remove the channel {path}?",
        "This erases its {queued}, its {dead_letters} and the {history} in its history, and disconnects "
        "its clients. It cannot be undone.", "Remove the channel", "Removed the channel {path}.",
        (Field("confirm", "Type the channel's name", required=True),), danger=True, look=_contents,
    ),
    "start": Action(
        "switch_channels", lambda visit: _the_channel(visit) | {"stopped": False}, "Start {path}?",
        "It takes and delivers events again.", "Start the channel", "Started {path}.",
    ),
    "stop": Action(
        "switch_channels", lambda visit: _the_channel(visit) | {"stopped": True}, "Stop {path}?",
        "Its suppliers and consumers are refused until it is started again.", "Stop the channel",
        "Stopped {path}.", danger=True,
    ),
    "block": Action(
        "switch_channels", lambda visit: _the_channel(visit) | {"blocked": True}, "Block {path}?",
        "It refuses new events, while its consumers go on.", "Block the channel", "Blocked {path}.",
        danger=True,
    ),
    "unblock": Action(
        "switch_channels", lambda visit: _the_channel(visit) | {"blocked": False}, "Unblock {path}?",
        "It takes new events again.", "Unblock the channel", "Unblocked {path}.",
    ),
    "raise": Action(
        "change_settings", _higher_limit, "Set -{setting} to {value}?", "{path}", "Set the limit",
        "The limit -{setting} is now {value}.",
    ),
    "add-subscription": Action(
        "add_subscription", _new_subscription, "Add a subscription to {path}",
        "It collects events from now on, whether or not a consumer is attached.", "Add the subscription",
        "The subscription {name} is collecting.",
        (
            Field("name", "Name", example="billing", required=True), WHERE,
            Field("since", "Start in history", "A time, or an age. Empty is now.", "2h"), ADDRESSES,
        ),
    ),
    "change-subscription": Action(
        "set_subscription", _edited("where", "addresses", of=("path", "name")),
        "Change the subscription {name} of {path}",
        "The events that it has already stay.", "Save the subscription", "Changed the subscription {name}.",
        (WHERE, ADDRESSES), look=_subscription,
    ),
    "roll-back": Action(
        "roll_back", lambda visit: {"transaction_id": visit.number("id")}, "Roll back transaction {id}?",
        "The events that it holds return to their queue, and those that it pushed are dropped. Its client's "
        "commit fails.", "Roll it back", "Rolled back transaction {id}.", section="transactions", danger=True,
    ),
    "commit": Action(
        "commit_prepared", _named("xid"), "Commit the prepared transaction {xid}?",
        LAST_RESORT + "decided to commit.", "Commit it", "Committed {xid}.", section="transactions",
        danger=True,
    ),
    "roll-back-prepared": Action(
        "rollback_prepared", _named("xid"), "Roll back the prepared transaction {xid}?",
        LAST_RESORT + "did not decide to commit.", "Roll it back", "Rolled back {xid}.",
        section="transactions", danger=True,
    ),
    "forget": Action(
        "forget_heuristic", _named("xid"), "Forget the decision on {xid}?",
        "Do it only if its coordinator will never come back, since it would then not hear of it.",
        "Forget it", "Forgot the decision on {xid}.", section="transactions", danger=True,
    ),
    "add-link": Action(
        "add_link", _texts("name", "source", "target", "where", "secret", "ca"), "Add a link",
        "It sends a channel's events on, and keeps them while its target is away.", "Add the link",
        "Added the link {name}.",
        (
            Field("name", "Name", example="to-head-office", required=True),
            Field("source", "From the channel", example="shop/orders", required=True),
            TARGET,
            WHERE,
            Field("secret", "Token", "For another service's https: address, or a webhook.", kind="secret"),
            Field("ca", "CA certificate", "In PEM, if no public CA vouches for the target.", kind="area"),
        ), section="links",
    ),
    "change-link": Action(
        "set_link", _edited("target", "where", "secret", "ca", of=("name",)), "Change the link {name}",
        "It keeps the {queued} that it has yet to send. A webhook cannot become a channel, or the reverse.",
        "Save the link", "Changed the link {name}.",
        (
            TARGET, WHERE,
            Field("secret", "Token", "Empty keeps it. A new target needs it again.", kind="secret"),
            Field("ca", "CA certificate", "In PEM. Empty keeps it.", kind="area"),
        ), section="links", look=_link,
    ),
    "pause-link": Action(
        "pause_link", _texts("name"), "Pause the link {name}?", "It keeps its events meanwhile.",
        "Pause the link", "Paused the link {name}.", section="links",
    ),
    "resume-link": Action(
        "resume_link", lambda visit: {"name": visit.text("name"), "accept": "accept" in visit.form},
        "Resume the link {name}?", "{error}", "Resume the link", "Resumed the link {name}.",
        (Field("accept", "If its target was restored or replaced", kind="checkbox", options=(
            ("yes", "Go on with the target as it is now", "It may lack events that were sent before."),)),),
        section="links", look=_link,
    ),
    "remove-link": Action(
        "remove_link", lambda visit: {"name": visit.text("name"), "force": True}, "Remove the link {name}?",
        "It has {queued} left to send. On a MultiCast channel, those are dropped.", "Remove the link",
        "Removed the link {name}.", section="links", danger=True, look=_link,
    ),
    "add-token": Action(
        "add_token", _new_token, "Make a token",
        "For a person at this console, or a program that uses the API.", "Make the token", "",
        (
            Field("name", "Name", "The log gives this name for each change.", "on-call", required=True),
            Field("roles", "Roles", kind="checkbox", options=(
                ("view", "view", "See counts and states, but no event's contents."),
                ("supply", "supply", "Push events."),
                ("consume", "consume", "Receive events."),
                ("operate", "operate", "View; read, redo, replay and move events; manage subscriptions."),
                ("admin", "admin", "Everything."))),
            Field("channels", "Only these channels", "Empty is all of them.", "shop/* billing/invoices"),
            Field("subscriptions", "Only these subscriptions", "Empty is all of them."),
        ), section="tokens",
    ),
    "remove-token": Action(
        "remove_token", _texts("name"), "Remove the token {name}?",
        "It stops working at once, for programs and for anyone who has signed in with it.",
        "Remove the token", "Removed the token {name}.", section="tokens", danger=True,
    ),
}
# fmt: on


async def act(visit: Visit) -> Response:
    if not (action := ACTIONS.get(visit.request.path_params["action"])):
        raise Problem(404, "there is no such page")
    visit.holder.require(CALLS[action.call].right)
    error, code = "", 200
    if visit.is_post:
        try:
            return await _carry_out(visit, action)
        except Problem as problem:
            error, code = words.refusal(problem.detail), problem.status_code
    found = await action.look(visit) if action.look else {}
    texts = defaultdict(str, dict(visit.params) | found)
    # An address fills in no field, so that a link from someone else cannot hide a choice in a long form.
    shown = visit.form if visit.is_post else QueryParams(found)
    names = [each.name for each in action.fields]
    kept = [(f"was-{name}", shown.get(f"was-{name}" if visit.is_post else name)) for name in names]
    return visit.page(
        "form", action.title.format_map(texts), code, about=action.about.format_map(texts), error=error,
        method="post", fields=action.fields, params=shown, kept=kept, button=action.button,
        danger=action.danger, back=_page_of(action, visit.request.query_params.get("path", "")),
        section=action.section,
    )  # fmt: skip


async def _carry_out(visit: Visit, action: Action) -> Response:
    arguments = action.arguments(visit)
    if action.call == "add_token":
        token = new_token(arguments["name"])
        await visit.call(action.call, sha256=hash_of(token), **arguments)
        return await pages.tokens(visit, token)
    if await visit.call(action.call, **arguments) is False and "xid" in arguments:
        raise Problem(409, "it has ended already, so nothing was changed")
    back = _page_of(action, "" if action.call == "remove_channels" else visit.text("path"))
    return visit.done(action.done.format_map(defaultdict(str, visit.params)), visit.text("back") or back)


def _page_of(action: Action, path: str) -> str:
    is_channel = "/" in path and not path.endswith("/*")
    return words.channel_url(path) if is_channel else words.url(action.section)
