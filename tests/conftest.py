import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests import harness
from tests.harness import CUDA, TARGET, TARGETS, Where

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), max_examples=30
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=120)
settings.register_profile("soak", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

_WAITING_FOLDERS = ("worker", "service", "dashboard", "packaging", "client")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One more than there are cores, since the tests of the service often wait."""
    return len(os.sched_getaffinity(0)) + 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Those tests come first, so that the short ones of the compiler even out the end of a parallel run."""
    items.sort(key=lambda item: item.path.parent.name not in _WAITING_FOLDERS)
    cases = Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("thorough", "gpu"))):
            # Unlike every second case, the parity of the bits keeps both values of a parameter that alternates.
            if cases[item.function].bit_count() % 2:
                item.add_marker(pytest.mark.thorough)
            cases[item.function] += 1


def pytest_generate_tests(metafunc):
    """What runs in the simulator runs on hardware too, under `-m gpu`."""
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if not marks & {"every_target", "cuda_too", "cuda"}:
        return
    targets = [] if "cuda" in marks else [*TARGETS] if "every_target" in marks else [TARGET]
    on_cuda = bool(marks & {"cuda", "cuda_too"})
    spared = [] if "older_targets_too" in marks else targets[:-1]
    places = [
        pytest.param(Where(each), id=each, marks=[pytest.mark.thorough] * (each in spared))
        for each in dict.fromkeys(targets + [CUDA] * on_cuda)
    ]
    places += [pytest.param(Where("cuda", "cuda"), id="gpu", marks=pytest.mark.gpu)] * on_cuda
    metafunc.parametrize("target", places, indirect=True)


@pytest.fixture(autouse=True)
def target(request):
    """The harness compiles for it unless it is told otherwise."""
    harness.where = getattr(request, "param", Where(TARGET))
    yield harness.where.target
    harness.where = Where(TARGET)
