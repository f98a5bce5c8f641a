"""Where the engine is kept."""

import shutil

import pytest

from shardforge.simulator import native


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The folders that the engine is built into. To save time, every build is a copy of one."""
    folders = []
    native.engine()
    source = native._build(tmp_path / "engine.so", (*native._FLAGS, *native._target(), "-O0"))

    def copy(path, flags):
        folders.append(path.parent)
        return shutil.copy(source, path)

    monkeypatch.setattr(native, "_build", copy)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return folders


def test_it_is_built_once_into_a_folder_that_only_the_user_can_change(builds, tmp_path):
    load, cache = native.engine.__wrapped__, tmp_path / "shardforge"
    assert load().operations == load().operations == native.engine().operations
    assert builds == [cache]
    cache.chmod(0o777)
    assert "mov.u32" in load().operations
    assert len(builds) == 2 and not builds[1].exists()
