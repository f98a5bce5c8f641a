"""A compiled module: one zip file, described by its manifest."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, Self

import pydantic

from api_schemas.manifest import FORMAT_VERSION, Manifest


class ArtifactError(ValueError):
    """The file is no artifact, is damaged, or cannot be used by this version or on this machine."""


class Artifact:
    """`manifest` is `manifest.json` as a dict, `info` the same as a model, and `data` the whole file."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            self.manifest: dict[str, Any] = json.loads(self._unzip("manifest.json"))
            is_newer = self.manifest["format_version"] > FORMAT_VERSION
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise ArtifactError("this is no Shardforge artifact: its manifest.json has no format version") from None
        if is_newer:
            raise ArtifactError(
                f"the artifact has format version {self.manifest['format_version']}, but this Shardforge reads "
                f"up to version {FORMAT_VERSION}: upgrade Shardforge"
            )
        try:
            self.info = Manifest.model_validate(self.manifest)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ArtifactError(
                f"the manifest is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
            ) from None

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Path(path).read_bytes())

    def save(self, path: str | os.PathLike[str]) -> None:
        """A file that is already there is replaced whole, or not at all."""
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            target.write_bytes(self.data)
            return
        unfinished = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            unfinished.write_bytes(self.data)
            unfinished.replace(target)
        except OSError as error:
            unfinished.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None

    def read(self, name: str) -> bytes:
        """One of the files that the manifest lists, checked against its checksum."""
        content = self._unzip(name)
        if f"sha256:{hashlib.sha256(content).hexdigest()}" != self.info.files.get(name):
            raise ArtifactError(f"the artifact is damaged: {name} does not match its checksum")
        return content

    def _unzip(self, name: str) -> bytes:
        try:
            with zipfile.ZipFile(io.BytesIO(self.data)) as archive:
                return archive.read(name)
        except KeyError:
            raise ArtifactError(f"this is no whole Shardforge artifact: it has no {name}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise ArtifactError(f"this is no Shardforge artifact, or it is damaged: {error}") from None

    def __repr__(self) -> str:
        return f"<Artifact for {self.info.target}: {', '.join(self.info.functions)}>"
