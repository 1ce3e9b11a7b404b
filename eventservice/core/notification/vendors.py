"""Properties that other Notification services define. They are accepted and logged, and have no effect.

They tune threads, retries and housekeeping, which the service's own settings govern here.
"""

from collections.abc import Iterable

from eventservice import log

BY_VENDOR = {
    "TAO": "BlockingPolicy ThreadPool ThreadPoolLanes",
    "omniNotify": """
        DeadAdminInterval DeadChanInterval DeadConProxyInterval DeadFilterInterval DeadOtherProxyInterval
        IncomingTimeout LocalClockInaccHi LocalClockInaccLo LocalClockTDF NumAdminGroups NumAdminThreads
        NumOChangeThreads NumProxyThreads NumPullThreads NumPushThreads NumSChangeThreads ObjectGCPeriod
        OutgoingTimeout PullEventPeriod QueueGCPeriod ReportingInterval
    """,
    "Orbacus": "MaxRetries MaxRetryTimeout PullInterval RequestTimeout RetryMultiplier RetryTimeout",
    "OpenFusion": """
        AutoSequenceBatchSize AutoSequenceTimeout ConnectedClient DisconnectCallback MaxInactivityInterval
        MaxMemoryUsage MaxMemoryUsagePolicy MaxReconnectAttempts PropagateQoS ReconnectInterval
        ThreadIdleTime ThreadPoolSize
    """,
}
IGNORED = frozenset(name for names in BY_VENDOR.values() for name in names.split())


def log_ignored(channel: str, request: Iterable[tuple[str, object]]) -> None:
    if names := sorted(IGNORED.intersection(name for name, _ in request)):
        log.info("qos_ignored", channel=channel, properties=",".join(names))
