"""Keeps strangers out, and turns every failure into an error in OpenAI's form."""

import asyncio
import hmac
import ipaddress
import re
from contextlib import suppress

from prometheus_client import Counter
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError, api_error
from .policy import STALL_SECONDS, Policy

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?")
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_LINGER_SECONDS = 5
_CLIENT_LEFT = 499


def guarded(app: ASGIApp, policy: Policy, responses: Counter) -> ASGIApp:
    guard = _Guard(app, policy, responses)
    return CORSMiddleware(guard, policy.origins, ["GET", "POST"], ["*"]) if policy.origins else guard


async def read_body(request: Request, most: int) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() not in ("application/json", ""):
        raise ApiError(415, "the header Content-Type must be application/json")
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= most:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        break
                else:
                    return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {STALL_SECONDS} seconds") from None
    raise ApiError(413, f"the body has more than {most} bytes", code="body_too_large")


class _Guard:
    """An ASGI middleware. It does not wrap `send`, so a token costs nothing here."""

    def __init__(self, app: ASGIApp, policy: Policy, responses: Counter) -> None:
        self._app, self._policy, self._responses = app, policy, responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_more = True

        async def noting_end() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        try:
            self._check(scope)
            await self._app(scope, noting_end, send)
        except ClientDisconnect:
            self._responses.labels(_CLIENT_LEFT).inc()
            await Response(status_code=_CLIENT_LEFT)(scope, receive, send)
        except Exception as cause:
            error = api_error(cause)
            self._responses.labels(error.status).inc()
            response = Response(to_json(error.body()), error.status, _HEADERS.get(error.status), "application/json")
            await send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            # To close on a client that is still sending would reset the connection before it has read the error.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while has_more:
                        await noting_end()
            await send({"type": "http.response.body"})

    def _check(self, scope: Scope) -> None:
        headers, policy = Headers(scope=scope), self._policy
        host = headers.get("host", "localhost").lower()
        if policy.hosts is not None and not _is_ours(host, policy.hosts):
            raise ApiError(403, f"the server is not {host:.100}: --allow-host adds a name", code="foreign_host")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", *policy.origins):
            raise ApiError(403, f"pages of {origin:.100} may not call: --allow-origin adds one", code="foreign_origin")
        if policy.api_key is not None and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(key.encode("latin-1"), policy.api_key.encode()) or scheme.lower() != "bearer":
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def _is_ours(host: str, names: tuple[str, ...]) -> bool:
    """A web page can point a name of its own at this machine, and so share our origin. With an address it cannot."""
    if not (match := _HOST.fullmatch(host)):
        return False
    with suppress(ValueError):
        return bool(ipaddress.ip_address(match[1] or match[2]))
    return match[2] in ("localhost", *names)


async def disconnection(receive: Receive) -> None:
    """Returns when the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass
