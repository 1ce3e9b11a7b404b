"""ES::ChannelUtil: local transactions, and a look at a channel."""

from typing import Any

from eventservice.corba import replies
from eventservice.corba.kinds import PROXY_KINDS
from eventservice.corba.objects import Reference
from eventservice.corba.servant import Servant
from eventservice.core.channels import Channel
from eventservice.core.ledger import QUEUED
from eventservice.service import traffic
from eventservice.stubs import ES, ES__POA

_PROXY_KIND = {
    ("supplier", "push"): ES.PROXY_PUSH_CONSUMER,
    ("supplier", "pull"): ES.PROXY_PULL_CONSUMER,
    ("consumer", "push"): ES.PROXY_PUSH_SUPPLIER,
    ("consumer", "pull"): ES.PROXY_PULL_SUPPLIER,
}


class UtilServant(Servant, ES__POA.ChannelUtil):
    def subject(self) -> Channel:
        return self.broker.owner_of(self.key())

    def local_begin(self, proxy: Reference) -> None:
        traffic.begin(self.engine, self.key(), self.objects.key_of(proxy, PROXY_KINDS))

    def local_commit(self, proxy: Reference) -> None:
        key = self.objects.key_of(proxy, PROXY_KINDS)
        replies.before_commit(key)
        traffic.commit(self.engine, self.key(), key)

    def local_rollback(self, proxy: Reference) -> None:
        traffic.rollback(self.engine, self.key(), self.objects.key_of(proxy, PROXY_KINDS))

    def pull_wait(self, proxy: Reference) -> None:
        traffic.pull_wait(self.engine, self.key(), self.objects.key_of(proxy, PROXY_KINDS))

    def pull_cancel(self, proxy: Reference) -> None:
        traffic.pull_cancel(self.engine, self.key(), self.objects.key_of(proxy, PROXY_KINDS))

    def get_queue_length(self) -> int:
        with self.engine.lock:
            self.engine.writer.flush()  # push consumers' acknowledgements may be waiting
            return self.subject().ledger.counts[QUEUED]

    def get_consumer_count(self) -> int:
        with self.engine.lock:
            return len(self.subject().clients("consumer"))

    def get_supplier_count(self) -> int:
        with self.engine.lock:
            return len(self.subject().clients("supplier"))

    def get_proxys(self, wanted: Any) -> list[Any]:
        with self.engine.lock:
            records = [proxy.record for proxy in self.subject().proxies.values() if proxy.counted]
        return [
            ES.ProxyData(kind, record.address, int(record.connected_at), None)
            for record in records
            if wanted in (kind := _PROXY_KIND[record.role, record.mode], ES.ALL_PROXYS)
        ]
