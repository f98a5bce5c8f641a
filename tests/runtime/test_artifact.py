import io
import json
import zipfile

import numpy as np
import pytest

import shardforge
from api_schemas.targets import TARGETS, runnable_targets
from tests.harness import function_text, random

SOURCE = function_text('x + R.const([1, 2], "float32")', {"x": random(2)})


@pytest.fixture(scope="module")
def artifact():
    return shardforge.compile(SOURCE)


def altered(artifact, name, change):
    original, result = zipfile.ZipFile(io.BytesIO(artifact.data)), io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for each in original.namelist():
            if (content := change(original.read(each)) if each == name else original.read(each)) is not None:
                archive.writestr(each, content)
    return result.getvalue()


def test_a_saved_artifact_loads_from_its_path(artifact, tmp_path):
    artifact.save(tmp_path / "a.zip")
    program = shardforge.load(str(tmp_path / "a.zip"))
    assert program["main"](np.ones(2, "f4")).tolist() == [2, 3]
    assert list(tmp_path.iterdir()) == [tmp_path / "a.zip"]
    assert sorted(artifact.manifest["files"]) == ["model.h", "model.so", "weights.safetensors"]
    with pytest.raises(KeyError, match="the artifact has main"):
        program["mian"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.so", lambda content: content[:-1] + b"x", "model.so does not match its checksum"),
        ("weights.safetensors", lambda content: None, "has no weights.safetensors"),
        ("manifest.json", lambda content: b"[]", "no format version"),
        ("manifest.json", lambda content: json.dumps({"format_version": 99}), "upgrade Shardforge"),
        ("manifest.json", lambda content: content.replace(b'"params"', b'"x"'), "damaged at functions.main.params"),
    ],
)
def test_a_damaged_artifact_is_refused(artifact, name, change, message):
    with pytest.raises(shardforge.ArtifactError, match=message):
        shardforge.load(shardforge.Artifact(altered(artifact, name, change)))


def test_a_truncated_file_is_refused(artifact):
    with pytest.raises(shardforge.ArtifactError, match="damaged"):
        shardforge.Artifact(artifact.data[:-100])


def test_an_artifact_for_another_processor_is_refused():
    foreign = next(target for target in TARGETS if target not in runnable_targets())
    with pytest.raises(shardforge.ArtifactError, match="this machine cannot run"):
        shardforge.load(shardforge.compile(SOURCE, target=foreign))
