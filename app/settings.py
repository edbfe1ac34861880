"""Server settings: each is a HOPMIX_* variable, and some are also flags."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import loky
from platformdirs import user_cache_path
from pydantic import DirectoryPath, Field, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from hopmix.models.errors import InputError
from hopmix.models.files.open import MAX_PIXELS
from hopmix.models.schema import explain

PREFIX = "HOPMIX_"
DAY = 86400


def usable_cores() -> int:
    """Within this process's affinity, and its container's CPU quota."""
    return int(loky.cpu_count())


class Settings(BaseSettings):
    """docs/operations.md describes each one."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    redis_url: str | None = Field(None, pattern="^(rediss?|unix)://")
    workers: PositiveInt = 1
    apis: PositiveInt = 1
    log_level: Literal["info", "warning", "error"] = "info"

    api_key: SecretStr | None = None
    allow_keyless: bool = False
    hosts: Annotated[tuple[str, ...], NoDecode] = ()
    cors_origins: Annotated[tuple[str, ...], NoDecode] = ()

    models: DirectoryPath | None = None
    preload: Annotated[tuple[str, ...], NoDecode] = ()
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    cuda_graphs: bool = False
    threads: PositiveInt = Field(default_factory=usable_cores)
    batch_pixels: PositiveInt | None = None
    hop_seconds: PositiveInt = 20
    cache: Path = Field(default_factory=lambda: user_cache_path("hopmix"))
    pulse_file: Path | None = None

    max_upload_bytes: PositiveInt = 64 << 20
    max_spooled_bytes: PositiveInt = 2 << 30
    max_upload_pixels: int = Field(MAX_PIXELS, gt=0, le=MAX_PIXELS)
    max_answer_pixels: PositiveInt = 25_000_000
    max_working_pixels: PositiveInt = 2_000_000
    max_work: PositiveInt = 32_000_000
    max_redis_bytes: PositiveInt = 512 << 20
    max_queue: PositiveInt = 256
    deadline_seconds: int = Field(300, ge=1, le=DAY)
    keep_seconds: int = Field(600, ge=1, le=DAY)
    drain_seconds: PositiveInt = 60

    @field_validator("hosts", "cors_origins", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        words = value.lower().replace(",", " ").split() if isinstance(value, str) else value
        return [word.rstrip("/") for word in words]

    @field_validator("preload", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("cors_origins")
    @classmethod
    def _origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[\w.:\[\]-]+", each) for each in origins):
            raise ValueError("give origins such as https://example.com:8443, between commas")
        return tuple(re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", each) for each in origins)

    @field_validator("redis_url")
    @classmethod
    def _parses(cls, url: str | None) -> str | None:
        try:
            _ = urlsplit(url or "").port
        except ValueError:  # whose own message would quote the password
            raise ValueError("percent-encode the password's signs, and check the port") from None
        return url

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not re.fullmatch(r"[!-~]+", key.get_secret_value().strip()):
            raise ValueError("use ASCII with no spaces, such as `openssl rand -hex 24` makes")
        return key and SecretStr(key.get_secret_value().strip())

    def require_redis(self) -> str:
        if not self.redis_url:
            raise InputError("give --redis-url or HOPMIX_REDIS_URL; `hopmix serve` brings its own")
        return self.redis_url

    def environment(self) -> dict[str, str]:
        """For a child process. A URL's password would show in `ps` if it were a flag."""

        def text(value: object) -> str:
            if isinstance(value, SecretStr):
                return value.get_secret_value()
            return ",".join(value) if isinstance(value, tuple) else str(value)

        values = self.model_dump(exclude_none=True)
        return os.environ | {PREFIX + name.upper(): text(value) for name, value in values.items()}


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """The environment's settings, changed by those `flags` that are not None."""
    try:
        return Settings(**{k: v for k in Settings.model_fields if (v := flags.get(k)) is not None})
    except ValidationError as error:
        raise InputError(f"a setting is not valid: {explain(error)}") from error
