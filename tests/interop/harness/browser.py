"""Fixtures for headless Chromium. A test file gets them with `pytest_plugins`."""

import shutil
import site
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .process import TOOLS

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 120_000
DESKTOP = {"viewport": {"width": 1400, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def playwright() -> Any:
    """Playwright is large, so it is a tool of its own that the quick tests do without."""
    installed = list(TOOLS.glob("browser/lib/python*/site-packages"))
    assert installed, "run tests/interop/install.sh browser"
    site.addsitedir(str(installed[0]))
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE_MS)
    return sync_api


@pytest.fixture
def expect(playwright: Any) -> Any:
    return playwright.expect


@pytest.fixture(scope="module")
def browser(playwright: Any) -> Iterator[Any]:
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium and put it on PATH as `chromium`"
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
        yield launched
        launched.close()


@pytest.fixture
def new_page(browser: Any) -> Iterator[Callable[..., Any]]:
    """Opens a tab in a new profile. A script's error, or a breach of the CSP, fails the test."""
    profiles, errors = [], []

    def note_breach(message: Any) -> None:
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def opened(**device: Any) -> Any:
        profile = browser.new_context(**device)
        profiles.append(profile)
        profile.set_default_timeout(PATIENCE_MS)
        profile.on("weberror", lambda failure: errors.append(failure.error))
        profile.on("console", note_breach)
        return profile.new_page()

    yield opened
    for profile in profiles:
        profile.close()
    assert errors == []


@pytest.fixture
def page(new_page: Callable[..., Any]) -> Any:
    return new_page(**DESKTOP)


@pytest.fixture
def phone(new_page: Callable[..., Any]) -> Any:
    return new_page(**PHONE)
