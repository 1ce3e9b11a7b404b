"""Links: adding, listing, pausing and removing them. link_runs.py has what their helper process asks for."""

import re
import secrets
from typing import Self

from eventservice.core.channel.channel import Channel
from eventservice.core.schema import SHARED
from eventservice.core.transaction.stored import StoredWork
from eventservice.errors import CommandError, UsageError
from eventservice.link_targets import (
    MASK,
    PREFIX,
    WEBHOOK,
    certificates_in,
    check_credentials,
    checked_target,
    is_esweb,
    is_webhook,
    link_of,
    masked,
    read_secret,
)
from eventservice.service.inlets import Inlets
from eventservice.service.links import LinkRecord, Links
from eventservice.service.operations.base import Json, Steps, exclusive, streamed
from eventservice.service.operations.subscribing import Subscribing, checked_fields, oldest_age

MAX_NAME_BYTES = 56  # leaves room in a session's name
MAX_LINKS = 1000
MAX_CA_BYTES = 500_000
SILENT_SECONDS = 5  # after which the helper process counts as down


def new_link(
    old: LinkRecord | None,
    name: str,
    source: str,
    target: str,
    where: str,
    secret: str,
    secret_file: str,
    ca: str,
) -> LinkRecord:
    """The checked record of a new link, or of one that takes the place and the backlog of `old`."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(
            f"a link's name is 1 to {MAX_NAME_BYTES} bytes of letters, digits, '.', '-' and '_', "
            f"not {name[:80]!r}"
        )
    if len(ca) > MAX_CA_BYTES:
        raise UsageError(f"the CA file may have at most {MAX_CA_BYTES} bytes")
    target, ca = checked_target(target), ca and certificates_in(ca)
    check_credentials(target, secret, ca)
    if old and (old.source != source or is_webhook(old.target) != is_webhook(target)):
        raise CommandError(f"the link {name} has another source or kind of target; first remove it")
    link = old or LinkRecord(name, secrets.token_hex(12), source, target)
    if not old or target != old.target:
        target_id = "" if is_webhook(target) else None
        link = link.changed(target=target, target_id=target_id, stopped="", may_reject=0)
    # Only a caller who could read the file gets it read again: others must not send it to a URL of theirs.
    rereads = bool(secret) and read_secret(secret_file) == secret
    return link.changed(
        secret=secret, secret_file=secret_file, rereads=rereads, ca=ca, **checked_fields(where, None)
    )


class Linking(Subscribing):
    def with_links(self, links: Links, inlets: Inlets) -> Self:
        self._links, self._inlets = links, inlets
        return self

    def links(self) -> list[Json]:
        """With no secrets. `state` is running, starting, waiting, stopped, paused or down."""
        self._engine.flush()
        return [self._link_row(link) for _, link in sorted(self._links.by_name.items())]

    def _link_row(self, link: LinkRecord) -> Json:
        found, (state, error) = self._links.subscription_of(link), self._link_state(link)
        is_ours = is_esweb(link.target) or link.target_id
        return {
            "name": link.name,
            "from": link.source,
            "to": masked(link.target),
            "kind": "webhook" if is_webhook(link.target) else "service" if is_ours else "corba",
            "where": self._where(link) or None,
            "state": state,
            "error": error or None,
            "queued": found.backlog if found else 0,
            "oldest": oldest_age(found) if found else None,
            "dead": found.queue.stored.dead if found else 0,
        }

    def _where(self, link: LinkRecord) -> str:
        """essub set may have changed it."""
        found = self._links.subscription_of(link)
        return found.record.where if found and found.id != SHARED else link.where

    def _link_state(self, link: LinkRecord) -> tuple[str, str]:
        if not self._links.subscription_of(link):
            return "stopped", f"{link.source} or the link's subscription was removed; add or remove the link"
        if link.stopped or link.paused:
            return ("stopped", link.stopped) if link.stopped else ("paused", "")
        if not self._running:
            return "down", "the service is not running"
        if self._links.held_back:
            return "down", "this store is a copy of one that still runs; see essetcnf --independent"
        if self._engine.now() - self._links.heard_at > SILENT_SECONDS:
            return "down", "the links' process does not answer; see the service's log"
        run = self._links.run_of(link.name)
        return run.state, run.error

    @exclusive
    def add_link(
        self,
        *,
        name: str,
        source: str,
        target: str,
        where: str = "",
        secret: str = "",
        secret_file: str = "",
        ca: str = "",
        replace: bool = False,
    ) -> bool:
        """`secret` is a token or a webhook's key, and `ca` is PEM text. False if the link existed.

        An existing link takes a new secret or CA. Dropping one, or any other change, takes `replace`.
        """
        channel, old = self._channel(source), self._links.by_name.get(name)
        link = new_link(old, name, channel.path, target, where, secret, secret_file, ca)
        if old and not replace:
            drops = (old.secret and not link.secret) or (old.ca and not link.ca)
            if drops or (link.target, link.where) != (old.target, self._where(old)):
                raise CommandError(f"there is a link {name} already; add --replace to change it")
        self._check_room_for([link])
        self._store_link(link, channel)
        return not old

    @exclusive
    def set_link(
        self, *, name: str, target: str = "", where: str | None = None, secret: str = "", ca: str = ""
    ) -> None:
        """What is left out stays. But a new target is never sent the old one's secret."""
        old = self._link_named(name)
        if MASK in target:
            raise UsageError(f"{MASK} stands for a hidden part of the target; write the new one in full")
        target, where = checked_target(target or old.target), self._where(old) if where is None else where
        keeps_secret = not secret and target == old.target
        if old.secret and is_webhook(target) and not (secret or keeps_secret):
            raise UsageError("a new target is not sent the old one's token; give its token too")
        ca = ca or old.ca * target.removeprefix(WEBHOOK).startswith("https:")
        link = new_link(old, name, old.source, target, where, old.secret if keeps_secret else secret, "", ca)
        if keeps_secret:
            link = link.changed(secret_file=old.secret_file, rereads=old.rereads)
        self._store_link(link, self._channel(old.source))

    def _check_room_for(self, links: list[LinkRecord]) -> None:
        """A new link must not take the events of a worker that happens to have a name like its own."""
        new = [link for link in links if link.name not in self._links.by_name]
        if len(self._links.by_name) + len(new) > MAX_LINKS:
            raise CommandError(f"a service can have {MAX_LINKS} links")
        readers = {
            link_of(name) for name, each in self._broker.sessions.by_name.items() if each.record.source
        }
        for link in new:
            name, channel = PREFIX + link.name, self._broker.channels.get(link.source)
            found = channel and self._broker.clients_of(channel).subscriptions.by_name.get(name)
            if link.name in readers or self._batches_of(link.name) or (found and not found.record.declared):
                raise CommandError(f"a worker uses the name {name}; give the link another name")

    def _store_link(self, link: LinkRecord, channel: Channel) -> None:
        """The subscription comes first. If a crash leaves it alone, the next try adopts it."""
        number, name, clients = SHARED, PREFIX + link.name, self._broker.clients_of(channel)
        if not channel.record.ptp:
            found = clients.subscriptions.by_name.get(name)
            number = (found or clients.subscribe(name, declared=True, where=link.where)).id
            if found and found.record.where != link.where:
                self.set_subscription(path=channel.path, name=name, where=link.where)
        if not self._links.by_name:
            self._links.heard_at = self._engine.now()  # its process has yet to start
        self._restart_link(link.changed(channel=channel.record.token, subscription=number))

    def _restart_link(self, link: LinkRecord) -> None:
        """Store it and end its run. That takes no more events, though a batch on its way may still arrive."""
        self._links.save(link)
        self._links.runs.pop(link.name, None)
        for name, session in list(self._broker.sessions.by_name.items()):
            if link_of(name) == link.name and session.record.source:
                session.fence(None, source="")
        if found := self._links.subscription_of(link):
            clients = self._broker.clients_of(found.channel)
            if readers := [p for p in clients.proxies.values() if link_of(p.record.session) == link.name]:
                clients.disconnect(readers, "its link was changed")

    @exclusive
    def pause_link(self, *, name: str) -> None:
        self._restart_link(self._link_named(name).changed(paused=True))

    @exclusive
    def resume_link(self, *, name: str, accept: bool = False) -> None:
        """With `accept`, a link that has stopped goes on though one of its ends was restored or replaced."""
        link = self._link_named(name)
        if accept and not link.stopped:
            raise CommandError(f"the link {name} has not stopped, so there is nothing to accept")
        self._restart_link(link.changed(paused=False, stopped="", accepts=accept))

    @streamed
    @exclusive
    def remove_link(self, *, name: str, force: bool = False) -> Steps[int]:
        """Returns the size of the backlog that went with it. A Point-To-Point channel keeps its events."""
        link = self._link_named(name)
        found = self._links.subscription_of(link)
        if found and found.id != SHARED and found.backlog and not force:
            raise CommandError(f"{name} has {found.backlog} events queued; let it send them, or add --force")
        if link.target_id != "" and self._batches_of(name) and not force:
            raise CommandError(f"{name} has sent events that may have arrived; try again, or add --force")
        self._restart_link(link.changed(paused=True))
        self._engine.flush()
        for batch in self._batches_of(name):
            if batch.is_prepared and not batch.writing:  # else its link has just ended it
                self._engine.writer.wait_for(self._broker.stored.rollback(batch, None, {}))
        self._links.remove(name)
        return (yield from self._end(found, None)) if found and found.id != SHARED else 0

    def _batches_of(self, name: str) -> list[StoredWork]:
        """The prepared transactions that hold the events which a link is sending."""
        found = self._broker.stored.by_xid.values()
        return [each for each in found if each.is_prepared and link_of(each.by.name) == name]

    def _link_named(self, name: str) -> LinkRecord:
        if name not in self._links.by_name:
            raise CommandError(f"there is no link {name}; {self._home.command('eslink', 'list')} shows them")
        return self._links.by_name[name]
