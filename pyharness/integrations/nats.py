"""Publishes the journal's events to NATS JetStream: at least once, and in order within a run.

Each event is acknowledged before the next is sent, and the cursor is kept in a bucket only after them. An
event's message id is its run and number, so the stream drops what a retry or a restart sends again.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from nats import errors
from nats.aio.client import Client
from nats.js import errors as js_errors
from nats.js.kv import KeyValue

from pyharness.errors import UsageError
from pyharness.journal import Store
from pyharness.kernel.codec import encode
from pyharness.kernel.execution import log
from pyharness.observe import follow

T = TypeVar("T")
BUCKET = "pyharness_cursors"
HEADER_BYTES = 256  # they count towards a message's size
RETRY_SECONDS = 1.0
_PASSING = (
    errors.TimeoutError,
    errors.NoRespondersError,
    errors.OutboundBufferLimitError,
    js_errors.NoStreamResponseError,
    js_errors.ServiceUnavailableError,
)


async def publish(
    store: Store, client: Client, *, subject: str = "pyharness", content: bool = False, wait: bool = True
) -> None:
    """Send each event to `<subject>.<kind>.<type>`, from where the last call for this subject stopped.

    It goes on until it is cancelled or, if `wait` is False, has caught up. A stream must take `<subject>.>`.
    """
    if not isinstance(subject, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", subject, re.ASCII):
        raise UsageError(f"subject={subject!r} must be words of letters, digits, _ and -, with dots between")
    if not isinstance(content, bool):
        raise UsageError(f"content= is True or False, not {content!r}")
    task = asyncio.create_task(_publish(store, client, subject, content, wait))
    try:
        await asyncio.shield(task)
    finally:
        # On Python 3.11 the client's `wait_for` loses a cancellation that comes together with a reply.
        while task.cancel():
            await asyncio.wait([task], timeout=0.01)


async def _publish(store: Store, client: Client, subject: str, content: bool, wait: bool) -> None:
    js = client.jetstream()
    try:
        stream = await js.stream_info(await js.find_stream_name_by_subject(f"{subject}.>"))
    except js_errors.NotFoundError:
        remedy = f'make one with add_stream(name=..., subjects=["{subject}.>"])'
        raise UsageError(f"no JetStream stream takes the subject {subject}: {remedy}") from None
    limits = (client.max_payload, stream.config.max_msg_size or -1)
    room = min(limit for limit in limits if limit > 0) - HEADER_BYTES
    try:
        cursors = await js.key_value(BUCKET)
    except js_errors.BucketNotFoundError:
        cursors = await js.create_key_value(bucket=BUCKET, replicas=stream.config.num_replicas or 1)

    async for segment in follow(store, after=await _cursor(store, cursors, subject), wait=wait):
        for event in segment.events:
            message = segment.to_json(event, content=content)
            if len(message) > room:
                message = segment.to_json(event)[:-1] + b',"too_large":true}'
            to, headers = (
                f"{subject}.{event.kind}.{event.type}",
                {"Nats-Msg-Id": f"{segment.run_id}:{event.seq}"},
            )
            await _insist(partial(js.publish, to, message, headers=headers))
        await _insist(partial(cursors.put, subject, encode([segment.cursor, segment.run_id])))


async def _cursor(store: Store, cursors: KeyValue, subject: str) -> int:
    """Another store's cursor, or one from before a restore, would silently skip events."""
    try:
        cursor, run_id = json.loads((await cursors.get(subject)).value or b"")
    except js_errors.KeyNotFoundError:
        return 0
    if [segment[:2] for segment in await store.segments(cursor - 1, limit=1)] != [(cursor, run_id)]:
        raise UsageError(
            f"the subject {subject} has been fed from another store: give this one a subject= of its own, "
            f"or start again by deleting the key {subject} of the bucket {BUCKET}"
        )
    return int(cursor)


async def _insist(request: Callable[[], Awaitable[T]]) -> T:
    warned = False
    while True:
        try:
            return await request()
        except _PASSING as error:
            if not warned:
                log.warning("JetStream is not taking events (%s): trying until it does", type(error).__name__)
            warned = True
        await asyncio.sleep(RETRY_SECONDS)
