"""`hopmix serve`, `api` and `worker`. Each imports only its own part: the API needs no torch."""

import ctypes
import gc
import logging
import os
from argparse import Namespace
from contextlib import suppress

from redis import RedisError

from hopmix.app.logs import start_log
from hopmix.app.settings import Settings, load_settings
from hopmix.models.errors import InputError
from hopmix.models.stored import StoredModel
from hopmix.worker.queue.connection import check_server
from hopmix.worker.scheduler import Step

log = logging.getLogger(__name__)

M_ARENA_MAX = -8


def _settings(args: Namespace) -> Settings:
    settings = load_settings(vars(args))
    start_log(settings.log_level)
    return settings


def serve(args: Namespace) -> None:
    from hopmix.app.cli import supervisor

    supervisor.serve(_settings(args))


def api(args: Namespace) -> None:
    from hopmix.app.api.server import run_api

    run_api(_settings(args), args.fd)


def worker(args: Namespace) -> None:
    settings = _settings(args)
    try:
        check_server(settings.require_redis())
        _work(settings)
    except RedisError as error:
        raise InputError(f"cannot reach Redis: {error}") from error
    except InputError:
        raise
    except Exception:
        log.critical("The worker cannot go on", exc_info=True)
        raise SystemExit(1) from None


def _work(settings: Settings) -> None:
    # Each thread would get a heap of its own, and keep there what a reload has freed.
    with suppress(AttributeError):  # only glibc has this
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)

    os.environ["OMP_NUM_THREADS"] = "1"  # torch's would spin on OpenVINO's cores

    from hopmix.worker.catalog import Catalog
    from hopmix.worker.engine.engine import Engine
    from hopmix.worker.queue.loop import WorkerLoop
    from hopmix.worker.queue.watchdog import Watchdog

    def load(model: StoredModel) -> Step:
        step = engine.load(model)
        gc.unfreeze()
        gc.collect()
        gc.freeze()  # so that no job waits for the collector to walk through all of torch
        return step

    engine = Engine(
        settings.device, settings.precision, settings.threads, settings.cuda_graphs, settings.cache
    )
    catalog = Catalog(settings.models, load, settings.preload)
    if unknown := set(settings.preload) - {*catalog.versions, *catalog.holdings().waiting}:
        log.error("HOPMIX_PRELOAD names %s, which is not served", ", ".join(sorted(unknown)))
    scheduler = engine.scheduler(settings.batch_pixels)
    watchdog = Watchdog(settings.hop_seconds, settings.pulse_file)
    WorkerLoop(settings.require_redis(), engine, catalog, scheduler, watchdog).run()
