"""The console's routes, and the checks before each: Host, cookie, forgery, and the table of rights."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from eventservice import log
from eventservice.network import is_loopback, split_address
from eventservice.web.console import actions, events, jobs, pages, words
from eventservice.web.console.sessions import is_same
from eventservice.web.console.visit import LIVE_SECONDS, Console, Visit, address_of, go_to, render
from eventservice.web.gateway import Gateway
from eventservice.web.holders import Holder
from eventservice.web.problems import Problem
from eventservice.web.rights import PAGES

Page = Callable[[Visit], Awaitable[Response]]

SAMPLE_SECONDS = 15  # while nobody looks, so that a chart has a past when someone does
MAX_FIELDS = 1000
CHANNEL = "channels/{group}/{channel}"
SHOWN: dict[str, Page] = {
    "": pages.overview,
    "channels": pages.channels,
    CHANNEL: pages.channel,
    f"{CHANNEL}/events": events.search,
    f"{CHANNEL}/events/{{event}}": events.event,
    f"{CHANNEL}/watch": events.watch,
    "transactions": pages.transactions,
    "links": pages.links,
    "tokens": pages.tokens,
}
POSTED_TOO: dict[str, Page] = {
    f"{CHANNEL}/push": events.push,
    f"{CHANNEL}/settings": pages.channel_settings,
    "settings": pages.settings,
    "do/{action}": actions.act,
    "jobs/{verb}": jobs.prepare,
    "running/{job}": jobs.follow,
}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}
WRONG_HOST = (
    "Without TLS, the console answers only as localhost. "
    "A proxy that --behind-proxy names must send X-Forwarded-Proto: https.\n"
)
TITLES = {400: "That cannot be done", 403: "Not allowed", 404: "Not found", 503: "The service is unavailable"}


class ConsoleApp:
    def __init__(self, gateway: Gateway, *, has_tls: bool) -> None:
        """`has_tls` is also true behind a proxy."""
        self._console = Console(gateway)
        self._sessions = self._console.sessions
        self._has_tls = has_tls
        self.sign_in_address = words.url("sign-in", key=self._sessions.owners_key)
        routes = [
            Route(f"/{path}", partial(self._serve, path, page), methods=methods)
            for table, methods in ((SHOWN, ["GET"]), (POSTED_TOO, ["GET", "POST"]))
            for path, page in table.items()
        ]
        self._router = Router([
            *routes,
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Route("/sign-out", partial(self._serve, "sign-out", self._sign_out), methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ])  # fmt: skip

    @asynccontextmanager
    async def sampling(self, _: object) -> AsyncIterator[None]:
        sampler = asyncio.create_task(self._keep_sampling())
        yield
        sampler.cancel()

    async def _keep_sampling(self) -> None:
        while True:
            with suppress(Problem):
                await self._console.survey()
            self._sessions.tidy()
            await asyncio.sleep(SAMPLE_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        if not _is_our_host(scope):
            refusal = PlainTextResponse(WRONG_HOST, 403)
            return await refusal(scope, receive, send_with_headers)
        try:
            await self._router(scope, receive, send_with_headers)
        except HTTPException as error:
            await _error_page(Request(scope), error, render)(scope, receive, send_with_headers)

    async def _serve(self, path: str, page: Page, request: Request) -> Response:
        cookie = request.cookies.get(_cookie_name(request), "")
        if not (session := self._sessions.find(cookie)):
            back = address_of(request) if request.method != "POST" else ""
            return go_to(words.url("sign-in", back=back if back != words.ROOT else None))
        visit = Visit(self._console, request, session, await _form(request))
        try:
            if visit.is_post and not is_same(visit.form.get("csrf", ""), session.csrf):
                raise Problem(
                    403, "this form is from an earlier sign-in, or another site; open its page again"
                )
            if page != self._sign_out:
                await self._console.gateway.confirm(session.holder)
            session.holder.require(PAGES[path])
            return await page(visit)
        except Problem as problem:
            if problem.status_code != 401:
                return _error_page(request, problem, visit.page)
            self._sessions.close(cookie)
            return go_to(words.url("sign-in"))
        except HTTPException:
            raise
        except Exception:
            log.error("internal_error", trace=traceback.format_exc())
            return _error_page(request, Problem(500, "esweb has failed; its log has the details"), render)

    async def _sign_in(self, request: Request) -> Response:
        params, address = await _form(request) or request.query_params, request.scope["client"][0]
        back = params.get("back", "")
        try:
            if request.method == "POST":
                holder = await self._console.gateway.authenticate(params.get("token", "").strip(), address)
                holder.require(PAGES[""])
            elif "key" not in params:
                return render("sign_in", "Sign in", back=back)
            elif not is_same(params["key"], self._sessions.owners_key):
                raise Problem(403, "this address is from an earlier start of esweb, which prints a new one")
            elif not (is_loopback(address) or address == request.scope["server"][0]):
                raise Problem(403, "this address works only on esweb's own machine; sign in with a token")
            else:
                holder = Holder.owner(address)
        except Problem as problem:
            error = words.sentence(problem.detail)
            return render("sign_in", "Sign in", problem.status_code, back=back, error=error)
        log.info("console_sign_in", token=holder.name, address=address)
        self._sessions.close(request.cookies.get(_cookie_name(request), ""))
        return self._with_cookie(request, go_to(back), self._sessions.open(holder))

    async def _sign_out(self, visit: Visit) -> Response:
        self._sessions.close(visit.request.cookies[_cookie_name(visit.request)])
        return self._with_cookie(visit.request, go_to(words.url("sign-in")), "")

    def _with_cookie(self, request: Request, response: Response, value: str) -> Response:
        """Lax, so that an address from a colleague opens signed in. Only a POST changes anything."""
        response.set_cookie(
            _cookie_name(request), value, max_age=None if value else 0, path=words.ROOT, secure=self._has_tls,
            httponly=True, samesite="lax",
        )  # fmt: skip
        return response


def _is_our_host(scope: Scope) -> bool:
    """Another site can point its name at this machine. With TLS, the certificate stops that."""
    with suppress(ValueError):
        host = Headers(scope=scope).get("host", "")
        return scope["scheme"] == "https" or is_loopback(split_address(host)[0])
    return False


def _cookie_name(request: Request) -> str:
    """A browser shares cookies among a host's ports, and each port may be another system."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"console-{port}" if port.isascii() and port.isdecimal() else "console"


async def _form(request: Request) -> QueryParams:
    if request.method != "POST":
        return QueryParams()
    # The browser says where a form came from. A proxy may change Host, so Origin is only the second choice.
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site != "same-origin" and (
        site or (origin and urlsplit(origin).netloc != request.headers.get("host"))
    ):
        raise Problem(403, "this form was sent by another site")
    body = await request.body()
    if body.count(b"&") > MAX_FIELDS:
        raise Problem(413, f"a form has at most {MAX_FIELDS} fields")
    return QueryParams(body)


def _error_page(request: Request, error: HTTPException, page: Callable[..., Response]) -> Response:
    code = error.status_code
    reason = error.detail if isinstance(error, Problem) else "there is no such page"
    every = code == 503 and request.method == "GET" and LIVE_SECONDS
    title = TITLES.get(code, TITLES[400] if code < 500 else "Something went wrong")
    return page("error", title, code, status=code, reason=words.refusal(reason), every=every)
