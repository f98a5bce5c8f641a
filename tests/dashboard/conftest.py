"""A real browser on a real service. Whatever the browser complains of fails the test."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.fixtures import client, http, service, start_service

__all__ = ["client", "http", "service", "start_service"]

_BROWSERS = "chromium", "chromium-browser", "google-chrome"
_STAY_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
_PATIENCE_MS = 30_000

expect.set_options(timeout=_PATIENCE_MS)


@pytest.fixture(scope="package")
def browser():
    """It ends with this package, as Playwright keeps an event loop running, in which `asyncio.run` would fail."""
    if (path := next(filter(None, map(shutil.which, _BROWSERS)), None)) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the dashboard's tests need a browser on PATH: {', '.join(_BROWSERS)}")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", *_STAY_OFFLINE])


@pytest.fixture
def expected_errors():
    """A test adds to this a part of each console error that it means to cause, such as "status of 404"."""
    return []


@pytest.fixture
def open_page(browser, expected_errors):
    """Gives a page whose relative URLs lead to the service at `url`."""
    contexts, errors = [], []

    def note_message(message):
        if message.type == "error":  # as a breach of the Content-Security-Policy is, too
            errors.append(message.text)

    def open_at(url, **options):
        def note_request(request):
            if not re.match(rf"data:|(blob:)?{re.escape(url)}/", request.url):
                errors.append(f"a request to {request.url}")

        context = browser.new_context(base_url=url, **{"viewport": {"width": 1280, "height": 800}} | options)
        contexts.append(context)
        context.set_default_timeout(_PATIENCE_MS)
        context.on("console", note_message)
        context.on("weberror", lambda thrown: errors.append(str(thrown.error)))
        context.on("request", note_request)
        return context.new_page()

    yield open_at
    for context in contexts:
        context.close()
    assert [error for error in errors if not any(part in error for part in expected_errors)] == []


@pytest.fixture
def page(open_page, service):
    return open_page(service.url)


@pytest.fixture
def run_snippet():
    """Runs the Python that a job's page shows, and gives its result."""

    def run(page):
        listing = page.get_by_label("Python that runs the artifact")
        listing.scroll_into_view_if_needed()
        expect(listing.locator(".plain")).to_have_count(0)
        names = {}
        exec("\n".join(listing.locator(".line").all_text_contents()), names)
        return names["result"]

    return run
