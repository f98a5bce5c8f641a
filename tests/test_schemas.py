import pytest

from tests.harness import errors


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": None}, "there is no target None"),
        ({"mesh": "0"}, "greater than or equal to 1"),
        ({"mesh": {"shape": []}}, "at least one axis"),
        ({"options": {"weights": ["\udcff"]}}, "options.weights.0"),
    ],
)
def test_a_bad_request_gets_one_diagnostic(settings, message):
    (diagnostic,) = errors("", **settings)
    assert message in diagnostic.message
