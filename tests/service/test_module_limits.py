import pytest

import shardforge
from tests.harness import function_text


def test_a_module_past_a_limit_is_a_failed_job_that_names_it(start_service):
    _, client = start_service("--workers=1", max_devices=2)
    for body, mesh, limit in [
        ("R.reshape(x, (9**9**9**9,))", None, "the limit is 64 bits"),
        ("R.exp(" * 3000 + "x" + ")" * 3000, None, "the limit is 150 (SHARDFORGE_MAX_NESTING)"),
        ("x + x", "4", "the meshes have 4 devices: the limit is 2 (SHARDFORGE_MAX_DEVICES)"),
    ]:
        with pytest.raises(shardforge.CompileError) as refusal:
            client.compile(function_text(body, {"x": ((2,), "float32")}), mesh=mesh)
        assert limit in refusal.value.diagnostics[0].message
