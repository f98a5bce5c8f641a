import os

import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working directory, and no sign of the CI system that may be running these tests."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "GITLAB_", "CI_")) or name in ("SHARDFORGE_SERVER", "SHARDFORGE_TOKEN"):
            monkeypatch.delenv(name)
    return tmp_path
