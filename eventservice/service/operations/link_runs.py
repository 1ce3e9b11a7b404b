"""What the links' helper process asks of the service.

Its calls name a *run*, and are ignored once that has ended: by an operator's change, or by a take-over.
"""

from eventservice import log
from eventservice.errors import CommandError
from eventservice.link_targets import is_webhook, link_of
from eventservice.service.links import LinkRecord, Position
from eventservice.service.operations.base import Json, exclusive, unlocked
from eventservice.service.operations.linking import Linking
from eventservice.service.operations.watching import Watching
from eventservice.service.prepared import Undecided

MAX_REJECTIONS = 5  # of events by a webhook, after each that it has taken


class LinkRuns(Linking, Watching):
    def link_runs(self, *, reports: dict[str, list[str]]) -> dict[str, Json]:
        """Takes each run's state and error. Returns the runs that there should be."""
        self._links.heard_at = self._engine.now()
        wanted = {}
        for name, link in self._links.by_name.items():
            if link.paused or link.stopped or not self._links.subscription_of(link):
                continue
            run = self._links.run_of(name)
            wanted[run.id] = {"name": name, "is_webhook": is_webhook(link.target)}
            state, error = reports.get(run.id, ("starting", ""))
            if (state, error) != (run.state, run.error) and not self._engine.runtime.stopping:
                run.state, run.error = state, error
                if error:
                    log.warning("link_waiting", link=name, cause=error)
                elif state == "running":
                    log.info("link_running", link=name)
        return wanted

    def _running_link(self, name: str, run: str) -> LinkRecord:
        if name not in self._links.by_name or self._links.run_of(name).id != run:
            raise CommandError("the link has been changed")
        return self._links.by_name[name]

    @exclusive
    def link_details(self, *, name: str, run: str, session: str) -> Json:
        """Its record with its secret, its position, and the batches that this session has left prepared."""
        link = self._running_link(name, run)
        self._links.run_of(name).calling_at = self._engine.now()
        batches = [each.xid for each in self._batches_of(name) if each.by.name == session]
        return vars(link) | {"position": vars(self._links.position(name)), "batches": batches}

    def link_upstream(self, *, name: str, run: str) -> list[str]:
        """Asked before each batch, and only if the last call to the target has succeeded."""
        link, found = self._running_link(name, run), self._links.run_of(name)
        found.reached_at, found.calling_at = found.calling_at, self._engine.now()
        return self._inlets.upstream_of(link, self._channel(link.source))

    @exclusive
    def link_rejected(self, *, name: str, run: str) -> bool:
        """Whether the event is to blame, and not a webhook that rejects every one."""
        link = self._running_link(name, run)
        if link.may_reject:
            self._links.save(link.changed(may_reject=link.may_reject - 1))
        return link.may_reject > 0

    @exclusive
    def link_reached(self, *, name: str, run: str, target_id: str, position: Json | None = None) -> None:
        """`position` is the target's, which an operator has told the link to accept."""
        link = self._running_link(name, run)
        if position is not None:
            self._links.save_position(name, Position(**position))
        if link.accepts or link.target_id != target_id:
            self._links.save(link.changed(target_id=target_id, accepts=False))

    @exclusive
    def stop_link(self, *, name: str, run: str, cause: str) -> None:
        self._restart_link(self._running_link(name, run).changed(stopped=cause))
        log.error("link_stopped", link=name, cause=cause)

    @unlocked
    def end_batch(self, *, xid: str, arrived: bool, count: int | None = None) -> None:
        """Consume its events or give them back. With a `count`, it becomes its link's position first."""

        def advance(count: int) -> None:
            if xid in self._broker.stored.by_xid:
                self._links.save_position(link_of(xid), Position(xid, count))

        def needing_trust() -> LinkRecord | None:
            link = self._links.by_name.get(link_of(xid))
            return link if link and is_webhook(link.target) and link.may_reject < MAX_REJECTIONS else None

        def trust() -> None:
            if link := needing_trust():
                self._links.save(link.changed(may_reject=MAX_REJECTIONS))

        if arrived and needing_trust():
            self._engine.run_exclusive(trust)
        if count is not None:
            self._engine.run_exclusive(advance, count)
        Undecided(self._engine).finish(None, xid, commit=arrived)

    # An operator cannot know whether a batch has arrived.

    def transactions(self) -> Json:
        """A prepared one has `link` if it is that link's batch."""
        lists = super().transactions()
        for row in lists["prepared"]:
            if (name := link_of(row["name"])) in self._links.by_name:
                row["link"] = name
        return lists

    @unlocked
    def commit_prepared(self, *, xid: str) -> bool:
        self._engine.run(self._check_is_no_batch, xid)
        return super().commit_prepared(xid=xid)

    @unlocked
    def rollback_prepared(self, *, xid: str) -> bool:
        self._engine.run(self._check_is_no_batch, xid)
        return super().rollback_prepared(xid=xid)

    def _check_is_no_batch(self, xid: str) -> None:
        if (name := link_of(xid)) in self._links.by_name:
            raise CommandError(f"the link {name} ends this once it reaches its target; see eslink list")
