"""A webhook: one CloudEvent in each request, signed as Standard Webhooks describes."""

import hashlib
import hmac
import json
import time
from base64 import b64encode
from dataclasses import dataclass

from omniORB import CORBA

from eventservice.client.session import Received
from eventservice.formats.cloudevents import of_payload
from eventservice.link_targets import signing_keys
from eventservice.links.posting import Poster
from eventservice.links.target import (
    Batch,
    Doubted,
    Outage,
    Reached,
    Rejected,
    Secret,
    Stop,
    Target,
    payloads_of,
)

LANES = 8  # requests at a time
TOO_LARGE, GONE = 413, 410
REJECTIONS = (400, 422)
MAX_RETRY_AFTER = 3600  # seconds


@dataclass
class Standing:
    """The pause that the receiver has asked for. All the lanes of a link share one."""

    until: float = 0  # when its Retry-After ends
    cause: str = ""


class Webhook(Target):
    def __init__(self, url: str, link: str, source: str, secret: Secret, ca: str, standing: Standing) -> None:
        self._poster = Poster(url, ca)
        self._link = link
        self._source = source
        self._secret = secret
        self._standing = standing

    def open(self) -> Reached:
        if (seconds := self._standing.until - time.monotonic()) > 0:
            raise Outage(self._standing.cause, seconds=seconds)
        return Reached()

    def send(self, batch: Batch) -> None:
        for event, payload in zip(batch.events, payloads_of(batch.events), strict=True):
            self.open()
            self._post(event, payload)

    def _post(self, event: Received, payload: bytes) -> None:
        try:
            document = of_payload(payload, self._source, event.id, event.time, event.detail.order_key)
            body = json.dumps(document, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
        except (ValueError, RecursionError, CORBA.SystemException) as error:
            raise Rejected(f"it has no form in JSON ({type(error).__name__})") from None
        reply = self._poster.post(body, self._headers(event, body))
        if reply.status in REJECTIONS:
            raise Doubted(str(reply))
        if reply.status == TOO_LARGE:
            raise Rejected(str(reply))
        if reply.status == GONE:
            raise Stop(f"{reply}, which asks for no more events; eslink resume tries it again")
        if not 200 <= reply.status < 300:
            if seconds := min(max(reply.retry_after or 0, 0), MAX_RETRY_AFTER):
                self._standing.cause = f"{reply}, with Retry-After"
                self._standing.until = max(self._standing.until, time.monotonic() + seconds)
                self.open()
            raise Outage(str(reply))

    def _headers(self, event: Received, body: bytes) -> dict[str, str]:
        # The same at each try. A volatile channel or a restored store uses an event's id again.
        unique = hashlib.sha256(f"{self._link} {event.id} {event.time}".encode())
        message_id, now = f"msg_{unique.hexdigest()[:32]}", str(int(time.time()))
        headers = {
            "Content-Type": "application/cloudevents+json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
        }
        signed = f"{message_id}.{now}.".encode() + body
        if digests := [hmac.digest(key, signed, "sha256") for key in signing_keys(self._secret())]:
            headers["webhook-signature"] = " ".join(f"v1,{b64encode(each).decode()}" for each in digests)
        return headers

    def close(self) -> None:
        self._poster.close()
