"""hopmix's roles as separate processes on a Redis that persists, each of which can be killed."""

import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from redis import RedisError

from harness.serving import HOPMIX, client_for, running, wait_for
from hopmix.app.cli.supervisor import redis_command
from hopmix.worker.queue.connection import connect


class Cluster:
    def __init__(self, stack, worker_command, variables):
        self.stack, self.worker_command = stack, worker_command
        self.socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "redis.sock"
        self.variables = variables | {"HOPMIX_REDIS_URL": f"unix://{self.socket}"}
        self.redis = stack.enter_context(connect(self.variables["HOPMIX_REDIS_URL"]))

    def start_redis(self, *options):
        def answers():
            with suppress(RedisError):
                return self.redis.ping()

        server = self.stack.enter_context(running(*redis_command(self.socket), *options))
        wait_for(answers)
        return server

    def start_api(self, port=0, **variables):
        command = running(*HOPMIX, "api", "--port", port, **self.variables | variables)
        api = self.stack.enter_context(command)
        api.url = api.printed(r"listening on (http://[\d.:]+)")
        api.http = self.stack.enter_context(client_for(api.url))
        return api

    def start_worker(self, **variables):
        command = running(*self.worker_command, **self.variables | variables)
        return self.stack.enter_context(command)

    def pid_running(self, job):
        worker = wait_for(lambda: self.redis.hget(f"rq:job:{job}", "worker_name"))
        return int(self.redis.hget(b"rq:worker:" + worker, "pid"))


@contextmanager
def cluster(worker_command=(*HOPMIX, "worker"), **variables):
    with ExitStack() as stack:
        yield Cluster(stack, worker_command, variables)
