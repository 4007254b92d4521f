"""The desk behind HTTP, on Starlette. Who is asking comes from the token, and from nowhere else."""

import argparse
import asyncio
import hmac
import json
import logging
import os
import re
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import Field, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from pyharness.errors import Conflict, StoreError, UsageError

from .contracts import Contract, Ticket
from .desk import Decision, Desk
from .model import from_environment

MAX_BODY = 64 << 10
CATCH_UP_SECONDS = 60


class Question(Contract):
    message: str = Field(pattern=r"\S", max_length=8000)
    session: str = Field(default="default", min_length=1, max_length=100)


class Verdict(Contract):
    decision: Decision


class Tokens:
    """Stands in for your own authentication: `id=token` pairs from the environment, with no default."""

    def __init__(self, variable: str) -> None:
        pairs = os.environ.get(variable, "").replace(",", " ").split()
        self.ids = {token.encode(): who for who, _, token in (pair.partition("=") for pair in pairs)}
        valid = all(re.fullmatch(r"[\w.@-]+=[!-~]{20,}", pair) for pair in pairs)
        if not pairs or not valid or len(self.ids) < len(pairs):
            raise SystemExit(
                f"Set {variable} to id=token,id=token: each token its own, of 20 characters or more."
            )

    def identify(self, request: Request) -> str:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        found = [who for token, who in self.ids.items() if hmac.compare_digest(token, given.encode())]
        if scheme.lower() != "bearer" or not found:
            raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})
        return found[0]


def respond(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def event(name: str, data: object) -> str:
    """As JSON on one line, so that no text can end its event or begin another."""
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


def application(desk: Desk, customers: Tokens, staff: Tokens) -> Starlette:
    def shown(ticket: Ticket) -> dict[str, Any]:
        """All that a customer sees. `done` comes from the shop's books, whatever the reply claims."""
        done = [remedy.model_dump(mode="json") for remedy in desk.shop.remedies(ticket.id)]
        return ticket.model_dump(include={"id", "session", "message", "status", "reply"}) | {"done": done}

    async def ask(request: Request) -> Response:
        customer = customers.identify(request)
        question = Question.model_validate_json(await request.body())
        ticket = await desk.open(customer, question.message, question.session)
        if "text/event-stream" not in request.headers.get("accept", ""):
            return respond(await asyncio.to_thread(shown, await desk.work(ticket)))

        words: asyncio.Queue[str | None] = asyncio.Queue()
        work = desk.work(ticket, words.put_nowait)
        work.add_done_callback(lambda _: words.put_nowait(None))

        async def events() -> AsyncIterator[str]:
            while (text := await words.get()) is not None:
                yield event("text", text)
            yield event("ticket", await asyncio.to_thread(shown, await work))

        return StreamingResponse(events(), media_type="text/event-stream")

    def own_tickets(request: Request) -> Response:
        return respond([shown(each) for each in desk.shop.tickets("customer", customers.identify(request))])

    async def pending(request: Request) -> Response:
        staff.identify(request)
        return respond(await desk.harness.pending())

    async def decide(request: Request) -> Response:
        who, where = staff.identify(request), request.path_params
        verdict = Verdict.model_validate_json(await request.body())
        try:
            await desk.decide(where["run_id"], where["id"], verdict.decision, by=who)
        except (UsageError, Conflict) as error:
            raise HTTPException(409, error.message) from error
        return Response(status_code=202)

    def escalations(request: Request) -> Response:
        staff.identify(request)
        return respond([shown(each) | each.model_dump() for each in desk.shop.tickets("status", "escalated")])

    async def health(request: Request) -> Response:
        await desk.harness.store.runs(limit=1)
        await asyncio.to_thread(desk.shop.rows, "SELECT 1 FROM orders LIMIT 1")
        return respond({"open_breakers": len(desk.harness.open_breakers())})

    async def metrics(request: Request) -> Response:
        return Response(await desk.metrics.render(), media_type=desk.metrics.CONTENT_TYPE)

    async def invalid(request: Request, error: Exception) -> Response:
        if not isinstance(error, ValidationError):  # the client left before the end of its request
            return Response(status_code=400)
        return respond(error.errors(include_url=False, include_input=False, include_context=False), 422)

    async def keep_up() -> None:
        while True:
            try:
                await desk.catch_up()
            except (StoreError, sqlite3.Error):
                logging.exception("could not take up the unfinished tickets")
            await asyncio.sleep(CATCH_UP_SECONDS)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with desk:
            chore = asyncio.create_task(keep_up())
            yield
            chore.cancel()

    routes = [
        Route("/support", ask, methods=["POST"]),
        Route("/support", own_tickets),
        Route("/staff/pending", pending),
        Route("/staff/pending/{run_id}/{id}", decide, methods=["POST"]),
        Route("/staff/escalations", escalations),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers = {ValidationError: invalid, ClientDisconnect: invalid}
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers=handlers, max_body_size=MAX_BODY)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the support desk.")
    parser.add_argument("folder", type=Path, help="where shop.db and runs.db are kept")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    customers, staff = Tokens("DESK_CUSTOMERS"), Tokens("DESK_STAFF")
    if customers.ids.keys() & staff.ids.keys():
        raise SystemExit("A token is in both DESK_CUSTOMERS and DESK_STAFF: give the staff their own.")
    args.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with from_environment() as model:
        app = application(Desk(model, args.folder), customers, staff)
        uvicorn.run(app, host=args.host, port=args.port, timeout_graceful_shutdown=5)


if __name__ == "__main__":
    main()
