"""A sample of ONNX's own node tests. `make conformance` runs them all."""

import dataclasses
import re
import zlib

import pytest

from tests.compiler.frontend.onnx.conformance import LEAST_SHARE, ROOT, node_cases, refusal_of, stale_claims

ONE_IN = 24


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in node_cases()}


def test_most_of_a_sample_passes_and_the_rest_is_refused(cases):
    sample = [case for name, case in cases.items() if zlib.crc32(name.encode()) % ONE_IN == 0]
    refused = {}
    for case in sample:
        print(case.name)  # shown if it fails
        if refusal := refusal_of(case):
            refused[case.name] = refusal
    assert len(sample) > len(cases) / ONE_IN * 0.8
    assert 1 - len(refused) / len(sample) >= LEAST_SHARE, refused


def test_the_docs_agree_on_their_figures_and_no_others_would_do(cases):
    stated = re.search(r"([\d,]+) \([\d.]+%\) pass", (ROOT / "docs/onnx.md").read_text("utf-8"))
    passed = int(stated[1].replace(",", ""))
    assert stale_claims(passed, len(cases)) == []
    assert [page for page, _ in stale_claims(passed - 10, len(cases))] == ["README.md", "docs/onnx.md"]


def test_a_wrong_result_is_not_taken_for_a_refusal(cases):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        refusal_of(dataclasses.replace(cases["test_add"], model=cases["test_sub"].model))


def test_a_refusal_may_come_from_the_compiler_or_from_the_call(cases):
    assert "dtype string" in refusal_of(cases["test_string_concat"])
    assert "at random" in refusal_of(cases["test_training_dropout"])
