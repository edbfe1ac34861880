"""The commands that every hop needs, on redis-py's bare connections.

Its client's pool, retries and callbacks cost as much again as the command does.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

Word = bytes | str | int | float
Command = tuple[Word, ...]

REPLY_SECONDS = 5
SCRIPT = Path(__file__).with_name("jobs.lua").read_text()
_DIGEST = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()


def _packed(commands: Sequence[Command]) -> list[bytes]:
    return [b"".join(map(hiredis.pack_command, commands))]  # type: ignore[arg-type]


class Wire:
    """For one thread."""

    def __init__(self, pool: redis.ConnectionPool) -> None:
        self.pool = pool
        self.connection: Any = pool.make_connection()
        self.posted: tuple[Command, int] | None = None

    def run(self, *operation: Word, after: Sequence[Command] = ()) -> Any:
        """An operation of the script, in one round trip with the commands that it comes `after`."""
        self.post(*operation, after=after)
        return self.collect()

    def post(self, *operation: Word, after: Sequence[Command] = ()) -> None:
        """Send it, and leave its reply for `collect`. One that is never collected is dropped."""
        self.collect()
        self.pool.ensure_connection(self.connection)
        self.connection.send_packed_command(_packed([*after, ("EVALSHA", _DIGEST, 0, *operation)]))
        self.posted = operation, len(after) + 1

    def collect(self) -> Any:
        """The reply to what was posted, or None if nothing was."""
        if not self.posted:
            return None
        (operation, replies), self.posted = self.posted, None
        try:
            with suppress(NoScriptError):
                return [self.connection.read_response() for _ in range(replies)][-1]
            self.connection.send_command("EVAL", SCRIPT, 0, *operation)
            return self.connection.read_response()
        except BaseException:
            self.connection.disconnect()  # or a later command would get this one's reply
            raise


class AsyncWire:
    """Each open stream holds a connection in a blocking read."""

    def __init__(self, url: str) -> None:
        self.pool = redis.asyncio.ConnectionPool.from_url(url)
        # redis-py would make a task of every write in order to time it.
        self.pool.connection_kwargs |= {"socket_timeout": None, "protocol": 3}
        self.pool.connection_kwargs["socket_read_size"] = 1 << 18  # a small frame in one read
        self.idle: list[redis.asyncio.connection.AbstractConnection] = []

    async def close(self) -> None:
        while self.idle:
            await self.idle.pop().disconnect()

    async def run(self, *operation: Word, after: Sequence[Command] = ()) -> Any:
        try:
            return await self.ask(*after, ("EVALSHA", _DIGEST, 0, *operation))
        except NoScriptError:
            return await self.ask(("EVAL", SCRIPT, 0, *operation))

    async def ask(self, *commands: Command) -> Any:
        """The last one's reply."""
        connection = self.idle.pop() if self.idle else self.pool.make_connection()
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                await self.pool.ensure_connection(connection)
                await connection.send_packed_command(_packed(commands))
                replies = [await connection.read_response() for _ in commands]
        except BaseException as error:
            await connection.disconnect(nowait=True)
            if isinstance(error, TimeoutError):
                raise redis.TimeoutError(f"no reply in {REPLY_SECONDS} s") from None
            raise
        self.idle.append(connection)
        return replies[-1]
