"""`make demo`: plays the trap, the cure and a crash with plain CORBA calls, and checks each outcome."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from typing import Any

from omniORB import CORBA

from eventservice.errors import CommandError
from eventservice.proof.processes import TIMEOUT_SECONDS, in_background, open_scratch, wait_for
from eventservice.proof.system import SingleService
from eventservice.stubs import ES

TRAP_SECONDS = 5
CURE_SECONDS = 2
COMPETITORS = 8
TRANSACTIONS, EVENTS_EACH = 100, 5
# What a call raises while the service is away, or because a restart has ended its transaction.
RESTART_ERRORS = (CORBA.COMM_FAILURE, CORBA.TRANSIENT, CORBA.TRANSACTION_REQUIRED, CORBA.BAD_INV_ORDER)


class Story:
    """Narrates what happens on a channel of its own."""

    def __init__(self, system: SingleService, title: str, name: str, *settings: str) -> None:
        print(f"\n{title}\n  $ esmkchnl -g demo -c {' '.join((name, '-ptp', *settings))}", flush=True)
        system.command("esmkchnl", "-g", "demo", "-c", name, "-ptp", *settings)
        orb = CORBA.ORB_init(["-ORBmaxGIOPConnectionPerServer", "50", "-ORBtraceLevel", "0"])
        self._channel = orb.string_to_object(f"corbaloc::1.2@{system.address}/demo/{name}")._narrow(
            ES.EventChannel
        )
        self.util = self._channel.create_util(ES.CHANNEL_UTIL)._narrow(ES.ChannelUtil)
        self._began = time.monotonic()

    def supplier(self) -> Any:
        proxy = self._channel.for_suppliers().obtain_push_consumer()
        proxy.connect_push_supplier(None)
        return proxy

    def consumer(self) -> Any:
        proxy = self._channel.for_consumers().obtain_pull_supplier()
        proxy.connect_pull_consumer(None)
        return proxy

    def begin_and_push(self, supplier: Any, *texts: str) -> None:
        self.util.local_begin(supplier)
        for text in texts:
            supplier.push(CORBA.Any(CORBA.TC_string, text))

    def queued(self) -> int:
        return int(self.util.get_queue_length())

    def tell(self, who: str, what: str) -> None:
        print(f"  {time.monotonic() - self._began:4.1f} s  {who:<9} {what}", flush=True)

    def check(self, holds: bool, claim: str) -> None:
        self.tell("checked" if holds else "WRONG", claim)
        if not holds:
            raise CommandError(f"it is not true that {claim}")


def raises(minor: int, call: Callable[[Any], object], proxy: Any) -> bool:
    try:
        call(proxy)
    except CORBA.COMM_FAILURE as error:
        if error.minor == minor:
            return True
        raise
    return False


def the_trap(system: SingleService) -> None:
    story = Story(
        system, "1. The trap: waiting inside the transaction", "trap", "-ltrntime", str(TRAP_SECONDS)
    )
    supplier, consumer, util = story.supplier(), story.consumer(), story.util
    util.local_begin(consumer)
    story.tell("consumer", f"local_begin: {TRAP_SECONDS} s are on the clock. pull: the channel is empty")
    pull = in_background(consumer.pull)
    time.sleep(TRAP_SECONDS * 0.4)
    story.begin_and_push(supplier, "order 1")
    story.tell("supplier", "local_begin, push")
    time.sleep(TRAP_SECONDS * 0.2)
    story.check(story.queued() == 0 and not pull.done(), "the uncommitted event is invisible")
    util.local_commit(supplier)
    story.tell("supplier", "local_commit")
    story.check(pull.result().value() == "order 1", "pull returns the event, with most of the time gone")
    story.tell("consumer", f"works for {TRAP_SECONDS / 2} s")
    time.sleep(TRAP_SECONDS / 2)
    late = raises(ES.MINOR_TRANSACTION_TIMEOUT, util.local_commit, consumer)
    story.check(late, "local_commit raises COMM_FAILURE c5")
    story.check(story.queued() == 1, "the event is still queued, so the work will be done twice")


def the_cure(system: SingleService) -> None:
    settings = "-ltrntime", str(CURE_SECONDS), "-wtime", "1"
    story = Story(system, "2. The cure: pull_wait, and only then begin", "cure", *settings)
    supplier, util = story.supplier(), story.util
    timeouts = {story.consumer(): 0 for _ in range(COMPETITORS)}

    def wait_for_event(consumer: Any) -> Any:
        while raises(ES.MINOR_WAIT_TIMEOUT, util.pull_wait, consumer):
            timeouts[consumer] += 1
        return consumer

    waiting = [in_background(wait_for_event, consumer) for consumer in timeouts]
    story.tell(
        "consumers", f"{COMPETITORS} of them call pull_wait, and call it again at each COMM_FAILURE c1"
    )
    wait_for(lambda: min(timeouts.values()) > CURE_SECONDS, "pull_wait to raise c1")
    story.tell("consumers", f"have all waited for longer than a transaction's {CURE_SECONDS} s")
    story.begin_and_push(supplier, "order 2")
    util.local_commit(supplier)
    story.tell("supplier", "local_begin, push, local_commit")
    consumer = wait(waiting, TIMEOUT_SECONDS, FIRST_COMPLETED).done.pop().result()
    util.local_begin(consumer)
    story.tell("consumer", "pull_wait returns. local_begin: only now does the clock start")
    story.check(consumer.pull().value() == "order 2", "pull returns the event at once")
    story.check(story.queued() == 1, "the event is still stored")
    util.local_commit(consumer)
    story.check(story.queued() == 0, "local_commit succeeds, and deletes it")
    story.check(sum(each.done() for each in waiting) == 1, f"the other {COMPETITORS - 1} were never woken")


def the_crash(system: SingleService) -> None:
    story = Story(system, "3. The crash: kill -9 in mid-stream", "crash")
    util = story.util
    committed: list[str] = []
    received: list[str] = []

    def persist(transaction: Callable[[], None], proxy: Any) -> None:
        while True:
            try:
                return transaction()
            except RESTART_ERRORS:
                time.sleep(0.05)
                with suppress(*RESTART_ERRORS):
                    util.local_rollback(proxy)

    def supply(proxy: Any) -> None:
        def send() -> None:
            texts = [f"order {len(committed) + offset}" for offset in range(EVENTS_EACH)]
            story.begin_and_push(proxy, *texts)
            util.local_commit(proxy)
            committed.extend(texts)

        for _ in range(TRANSACTIONS):
            persist(send, proxy)
            time.sleep(0.01)

    def consume(proxy: Any) -> None:
        def take() -> None:
            util.pull_wait(proxy)
            util.local_begin(proxy)
            received.append(proxy.pull().value())
            util.local_commit(proxy)

        while True:
            persist(take, proxy)

    story.begin_and_push(story.supplier(), "never committed")
    story.tell("bystander", "local_begin, push, and no commit")
    supplying, consuming = in_background(supply, story.supplier()), in_background(consume, story.consumer())
    story.tell("supplier", f"commits {TRANSACTIONS} transactions of {EVENTS_EACH} events; a consumer loops")
    wait_for(lambda: len(committed) >= TRANSACTIONS * EVENTS_EACH / 2 or supplying.done(), "the supplier")
    story.tell("service", f"kill -9, with {len(committed)} events committed and {len(received)} received")
    system.crash()
    story.tell("service", "is back. The clients roll back, and go on with the proxies that they had")
    supplying.result(TIMEOUT_SECONDS)
    wait_for(lambda: consuming.done() or _drained(story), "the consumer")
    if consuming.done():
        consuming.result()
    story.check(set(committed) <= set(received), f"all {len(committed)} committed events arrived")
    story.check(set(received) <= set(committed), "the uncommitted event never appeared")
    story.tell(
        "consumer", f"saw {len(received) - len(committed)} of them twice; local transactions allow that"
    )


def _drained(story: Story) -> bool:
    with suppress(*RESTART_ERRORS):  # a connection to the killed process fails once
        return story.queued() == 0
    return False


def main() -> None:
    try:
        with open_scratch() as scratch:
            system = SingleService(scratch)
            print(f"A throw-away service is running at {system.address}.")
            for story in (the_trap, the_cure, the_crash):
                story(system)
    except (CommandError, CORBA.Exception) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit("The demo was interrupted.")
    print("\nAll three went as documented. For exactly once, whatever is killed, run esprove.")


if __name__ == "__main__":
    main()
