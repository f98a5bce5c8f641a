"""The API's settings, from SHARDFORGE_* variables."""

from pydantic import ByteSize, Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from api_schemas.diagnostics import CompileError
from api_schemas.targets import resolve_target


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SHARDFORGE_", env_ignore_empty=True, frozen=True)

    default_target: str = "cpu"
    offer_seconds: float = Field(default=600, ge=2, le=10**9)
    max_request_size: ByteSize = Field(default=ByteSize(64 << 20), gt=0)
    max_blob_size: ByteSize = Field(default=ByteSize(2 << 30), gt=0)
    max_queue_depth: int = Field(default=10_000, ge=1)
    cache_size: ByteSize = Field(default=ByteSize(8 << 30), gt=0, lt=1 << 52)
    keep_seconds: float = Field(default=7 * 86400, ge=1, le=10**10)

    @field_validator("default_target")
    @classmethod
    def _resolve(cls, name: str) -> str:
        try:
            return resolve_target(name)
        except CompileError as error:
            raise ValueError(f"{error.diagnostics[0].message}; {error.diagnostics[0].hint}") from None
