"""Loads an artifact."""

import os
from collections.abc import Iterator, Mapping

import numpy as np

from api_schemas.targets import runnable_targets
from shardforge.artifact import Artifact, ArtifactError
from shardforge.runtime.entry import Entry
from shardforge.runtime.function import Bound, Function
from shardforge.runtime.native import Library
from shardforge.runtime.transport import Transport

_MOST_THREADS = 4096


class Program(Mapping[str, Function]):
    """The functions of a loaded artifact, by name. Its threads end when nothing refers to it or to them."""

    def __init__(self, artifact: Artifact, threads: int, transport: Transport) -> None:
        self.artifact = artifact
        self.threads = threads
        info, library = artifact.info, Library(artifact, threads, transport)
        weights = artifact.read("weights.safetensors") if "weights.safetensors" in info.files else b""
        constants = np.frombuffer(weights, np.uint8)
        # Where constants are the only weights, binding nothing does the work on them.
        self._functions = {
            name: Function(Entry(name, function, library, constants), Bound()).bind()
            for name, function in info.functions.items()
        }

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise KeyError(f"there is no function {name!r}; the artifact has {', '.join(self._functions)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)


def load(artifact_or_path: Artifact | str | os.PathLike[str], threads: int | None = None) -> Program:
    """Load an artifact's native code into this process. The threads, by default one a core, are shared by its ranks."""
    if threads is None:
        threads = len(os.sched_getaffinity(0))
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise ValueError(f"threads must be a number from 1 to {_MOST_THREADS}, not {threads!r}")
    artifact = artifact_or_path if isinstance(artifact_or_path, Artifact) else Artifact.open(artifact_or_path)
    if artifact.info.target not in runnable_targets():
        raise ArtifactError(
            f"the artifact is for {artifact.info.target}, which this machine cannot run; "
            f"compile it for {' or '.join(runnable_targets()) or 'another machine'}"
        )
    return Program(artifact, threads, Transport())
