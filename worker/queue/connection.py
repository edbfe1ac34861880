"""Connections to Redis, and the check that a server can do all that hopmix asks of it."""

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError, ReadOnlyError
from rq import Queue
from rq.defaults import RQ_KEY_PREFIX
from rq.serializers import JSONSerializer

from hopmix.models.errors import InputError
from hopmix.worker.queue import keys

MIN_VERSION = 6, 2, 0
"""The first with LMOVE, by which RQ takes a job without the risk of losing it."""

_PROBES = [
    "DEL {}", "EVAL return 1 {}", "EXISTS {}", "EXPIRE {} 1", "GET {}", "GETRANGE {} 0 0",
    "HDEL {} a", "HGETALL {}", "HINCRBY {} a 1", "HINCRBYFLOAT {} a 1", "HSET {} a 1", "LLEN {}",
    "BLMOVE {0} {0} LEFT RIGHT 1", "LMOVE {0} {0} LEFT RIGHT", "LPUSH {} a", "LREM {} 1 a",
    "PEXPIRE {} 1", "RPUSH {} a", "SADD {} a", "SCRIPT LOAD return", "SET {} a", "SMEMBERS {}",
    "TIME", "UNLINK {}", "XADD {} * a 1", "XLEN {}", "XREAD STREAMS {} 0", "ZADD {} 1 a",
    "ZRANGEBYSCORE {} 0 1", "ZREM {} a",
]  # fmt: skip
"""Commands of each kind that hopmix and RQ use, for a key."""


def connect(url: str) -> redis.Redis:
    # No retries: a command that was sent twice could dequeue twice.
    return redis.Redis.from_url(url, retry=redis.retry.Retry(NoBackoff(), 0))


def connect_async(url: str) -> redis.asyncio.Redis:
    """Each open stream holds one of its connections in a blocking read."""
    # After a failover the old primary refuses writes, and a new connection finds the new one.
    # Nothing else is retried, since a command that was sent twice could enqueue twice.
    retry = redis.asyncio.retry.Retry(NoBackoff(), 1, (ReadOnlyError,))
    return redis.asyncio.Redis.from_url(url, retry=retry, max_connections=1 << 16)


def open_queue(connection: redis.Redis) -> Queue:
    return Queue(keys.QUEUE, connection, serializer=JSONSerializer)


def check_server(url: str) -> None:
    """Name what is wrong with a Redis that answers, before any job depends on it."""
    with connect(url) as server:
        try:
            info = server.info()
            require_version(str(info["redis_version"]))
            if info.get("cluster_enabled"):
                raise InputError(
                    "this Redis is in cluster mode, which RQ cannot use: give a standalone one"
                )
            _check_rights(server)
        except NoPermissionError as error:
            raise InputError(
                f"Redis's ACL lacks a right ({error}): give the user +@all -@dangerous +info, the "
                f"keys ~{keys.NAMESPACE}* ~{RQ_KEY_PREFIX}:* and the channels &{RQ_KEY_PREFIX}:*"
            ) from error
        except redis.ResponseError as error:
            if "HELLO" not in str(error).upper():  # Redis 6.0 brought that handshake
                raise
            require_version("5 or older")


def is_new_enough(version: str) -> bool:
    return tuple(int(part) for part in version.split(".") if part.isdecimal()) >= MIN_VERSION


def require_version(version: str) -> None:
    if not is_new_enough(version):
        raise InputError(f"this Redis is version {version}, and hopmix needs 6.2: upgrade it")


def _check_rights(server: redis.Redis) -> None:
    """Redis checks a command as a transaction queues it, so none of these has to run."""
    names = f"{keys.NAMESPACE}probe", f"{RQ_KEY_PREFIX}:probe"
    commands = [[word.format(name) for word in line.split()] for line in _PROBES for name in names]
    connection = server.connection_pool.get_connection()
    for command in (["MULTI"], *commands, ["PUBLISH", f"{RQ_KEY_PREFIX}:probe", ""], ["DISCARD"]):
        connection.send_command(*command)
        try:
            connection.read_response()
        except (redis.OutOfMemoryError, ReadOnlyError):
            continue  # these pass, and jobs get their own errors meanwhile
