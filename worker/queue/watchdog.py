"""Exits a worker that has hung, so that it can be replaced and its jobs retried."""

import faulthandler
import logging
import os
import time
from pathlib import Path

log = logging.getLogger(__name__)

HOP_PIXELS = 250_000
"""A hop on more pixels than this gets more time, in proportion."""
SLACK_SECONDS = 30


class Watchdog:
    def __init__(self, hop_seconds: float, pulse: Path | None) -> None:
        self.hop_seconds, self.pulse = hop_seconds, pulse
        self.expect_anything()

    def expect_hop(self, pixels: int) -> None:
        self.due = time.monotonic() + self.hop_seconds * max(1, pixels / HOP_PIXELS)

    def expect_anything(self) -> None:
        self.due = time.monotonic() + SLACK_SECONDS

    def check(self) -> None:
        """Called every second, from a thread other than the one that is watched."""
        if (left := self.due - time.monotonic()) < 0:
            log.critical("The worker has hung: exiting")
            os._exit(1)
        # This timer needs no GIL, so it also catches a hang that keeps `check` from running.
        faulthandler.dump_traceback_later(left + SLACK_SECONDS, exit=True)
        if self.pulse:
            self.pulse.touch()
