"""Server settings: each is a HOPMIX_* variable, and some are also flags."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import DirectoryPath, Field, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from hopmix.models.decoding import MAX_PIXELS
from hopmix.models.errors import InputError
from hopmix.models.schema import explain

PREFIX = "HOPMIX_"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Settings(BaseSettings):
    """docs/operations.md describes each one."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    redis_url: str | None = Field(None, pattern="^(rediss?|unix)://")
    workers: PositiveInt = 1

    models: DirectoryPath | None = None
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: PositiveInt = Field(default_factory=usable_cores)
    batch_pixels: PositiveInt | None = None

    max_upload_bytes: PositiveInt = 64 << 20
    max_spooled_bytes: PositiveInt = 2 << 30
    max_upload_pixels: int = Field(MAX_PIXELS, gt=0, le=MAX_PIXELS)
    max_answer_pixels: PositiveInt = 25_000_000
    max_working_pixels: PositiveInt = 2_000_000
    max_work: PositiveInt = 32_000_000
    max_total_work: PositiveInt = 256_000_000
    max_queue: PositiveInt = 256
    deadline_seconds: PositiveInt = 300

    def require_redis(self) -> str:
        if not self.redis_url:
            raise InputError("give --redis-url or HOPMIX_REDIS_URL; `hopmix serve` brings its own")
        return self.redis_url

    def environment(self) -> dict[str, str]:
        """For a child process. A URL's password would show in `ps` if it were a flag."""
        values = self.model_dump(mode="json", exclude_none=True)
        return os.environ | {PREFIX + name.upper(): str(value) for name, value in values.items()}


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """The environment's settings, changed by those `flags` that are not None. Starts the log."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("hopmix").setLevel(logging.INFO)
    try:
        return Settings(**{k: v for k in Settings.model_fields if (v := flags.get(k)) is not None})
    except ValidationError as error:
        raise InputError(f"a setting is not valid: {explain(error)}") from error
