"""The pages that show the service's state, and its settings."""

from collections.abc import Callable
from heapq import nsmallest
from typing import Any

from starlette.responses import Response

from eventservice.settings import SETTINGS, UNSET
from eventservice.web.console import findings, words
from eventservice.web.console.findings import Finding, path_of
from eventservice.web.console.trends import Counts, Rates
from eventservice.web.console.visit import Json, Visit
from eventservice.web.problems import Problem

PAGE = 50  # rows
TROUBLED, BUSIEST = 12, 8  # channels on the overview

Order = Callable[[Counts, Rates], Any]
ORDERS: dict[str, Order] = {
    "name": lambda *_: 0,
    "trouble": lambda counts, _: -counts.trouble,
    "in": lambda _, rates: -rates.incoming,
    "out": lambda _, rates: -rates.outgoing,
    "queued": lambda counts, _: -counts.queued,
    "dead": lambda counts, _: -counts.dead,
}


async def _survey(visit: Visit) -> dict[str, Counts]:
    channels, holder = (await visit.console.survey()).channels, visit.holder
    return {path: counts for path, counts in channels.items() if holder.covers(path)}


def _first(visit: Visit, count: int, channels: dict[str, Counts], order: Order) -> list[str]:
    rates_of = visit.console.trends.rates_of
    return nsmallest(count, channels, key=lambda path: (order(channels[path], rates_of(path)), path))


async def _transactions(visit: Visit) -> dict[str, list[Json]]:
    """Without the batches that links are sending, which only the link can end."""
    lists = await visit.call("transactions")
    return {**lists, "prepared": [row for row in lists["prepared"] if "link" not in row]}


async def _doubts(visit: Visit, path: str | None = None) -> list[Finding]:
    """The transactions in doubt: all, or those of one channel."""
    lists = {
        kind: [row for row in rows if path is None or path in row.get("channels", ())]
        for kind, rows in (await _transactions(visit)).items()
    }
    return [*findings.in_transactions(lists, (await visit.call("settings"))["2pctime"]["value"])]


def _shown(visit: Visit) -> int:
    return 1 << 30 if visit.text("all") else PAGE


async def overview(visit: Visit) -> Response:
    channels = await _survey(visit)
    troubled = {path: counts for path, counts in channels.items() if counts.trouble}
    worst = _first(
        visit, TROUBLED, troubled, lambda counts, _: (-counts.trouble, -counts.dead - counts.queued)
    )
    busiest = _first(visit, BUSIEST, channels, lambda counts, rates: (-sum(rates), -counts.queued))
    rows = {path_of(row): row for row in await visit.call("some_channels", paths=[*{*worst, *busiest}])}
    status, links = await visit.call("status"), await visit.call("links")
    found = [*findings.in_service(status), *await _doubts(visit), *findings.in_links(links)]
    for path in filter(rows.__contains__, worst):
        subscriptions = await visit.call("subscriptions", path=path) if rows[path]["queued"] else []
        found += findings.in_channel(rows[path], subscriptions, links)
    rates = [each for path, each in visit.console.trends.rates.items() if path in channels]
    totals = {name: sum(getattr(each, name) for each in rates) for name in Rates._fields}
    totals |= {name: sum(getattr(each, name) for each in channels.values()) for name in ("queued", "dead")}
    more = len(troubled) - len(worst)
    heading = "All is well"
    if found:
        heading = f"{words.counted(len(found), 'problem')}{', and more,' * bool(more)} to look at"
    return visit.page(
        "overview", heading, live=True, heading=heading, status=status, found=_worst_first(found), more=more,
        totals=totals, count=len(channels), busiest=[rows[path] for path in busiest if path in rows],
    )  # fmt: skip


def _worst_first(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda each: each.tone != "bad")


async def channels(visit: Visit) -> Response:
    wanted, sort = visit.text("q"), visit.text("sort")
    sort = sort if sort in ORDERS else "trouble"
    part = wanted.casefold().removesuffix("*")
    found = {path: counts for path, counts in (await _survey(visit)).items() if part in path.casefold()}
    page = max(min(visit.number("page"), -(-len(found) // PAGE)), 1)
    first = (page - 1) * PAGE
    rows = await visit.call("some_channels", paths=_first(visit, first + PAGE, found, ORDERS[sort])[first:])
    values = {"q": wanted, "sort": sort, "page": page, "first": first, "count": len(found)}
    return visit.page("channels", "Channels", live=True, channels=rows, **values)


async def channel(visit: Visit) -> Response:
    row = await visit.channel()
    path = path_of(row)
    await visit.console.survey()
    subscriptions = sorted(await visit.call("subscriptions", path=path), key=lambda each: -each["queued"])
    clients = [each for each in await visit.call("clients", path=path) if not each["subscription"]]
    links = [each for each in await visit.call("links") if each["from"] == path]
    found = [*findings.in_links(links), *findings.in_channel(row, subscriptions, links)]
    found += await _doubts(visit, path)
    names = {} if row["ptp"] else {each["id"]: words.subscription_name(each) for each in subscriptions}
    return visit.page(
        "channel", "", live=True, tab="", channel=row, found=_worst_first(found), shown=_shown(visit),
        subscriptions=subscriptions, clients=clients, names=names, links=links,
    )  # fmt: skip


async def transactions(visit: Visit) -> Response:
    lists = await _transactions(visit)
    oldest_first = {kind: sorted(rows, key=lambda row: -row["age"]) for kind, rows in lists.items()}
    return visit.page("transactions", "Transactions", live=True, shown=_shown(visit), **oldest_first)


async def links(visit: Visit) -> Response:
    return visit.page("links", "Links", live=True, links=await visit.call("links"))


async def tokens(visit: Visit, secret: str = "") -> Response:
    return visit.page("tokens", "Tokens", section="tokens", tokens=await visit.call("tokens"), secret=secret)


async def settings(visit: Visit) -> Response:
    """The service's, or a group's."""
    if group := visit.text("group"):
        return await _settings(visit, f"Settings of the group {group}", {"group": group}, scope=f"{group}/*")
    return await _settings(visit, "Settings of the service", {}, scope=None)


async def channel_settings(visit: Visit) -> Response:
    row = await visit.channel()
    whose = {"group": row["group"], "channel": row["channel"]}
    return await _settings(visit, "Settings", whose, scope=path_of(row), channel=row, tab="settings")


async def _settings(visit: Visit, title: str, whose: Json, **values: Any) -> Response:
    """A form sends each value with what it was, so that it undoes nobody else's change."""
    error, code = "", 200
    if visit.is_post:
        typed = {name: visit.text(f"set-{name}") for name in SETTINGS if f"set-{name}" in visit.form}
        texts = {
            name: text or UNSET for name, text in typed.items() if text != visit.form.get(f"was-{name}", "")
        }
        try:
            if texts:
                await visit.call("change_settings", texts=texts, **whose)
            later = " It takes effect at the next restart." * any(SETTINGS[n].needs_restart for n in texts)
            saved = f"Saved: {', '.join(SETTINGS[name].label for name in texts)}.{later}"
            return visit.done(saved if texts else "Nothing was changed.", visit.address)
        except Problem as problem:
            error, code = f"Nothing was saved: {problem.detail}.", problem.status_code
    layer, rows = [*whose][-1] if whose else "service", []
    for name, entry in (await visit.call("settings", **whose)).items():
        setting, source = SETTINGS[name], entry["source"]
        rows.append((setting, words.as_typed(entry["value"], setting.unit), source, source == layer))
    return visit.page("settings", title, code, rows=rows, error=error, **values)
