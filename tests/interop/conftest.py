"""Servers that are slow to start, so the test files share them."""

import pytest

from harness.hermes import hermes
from harness.scripted_model import scripted_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    with scripted_model(tmp_path_factory.mktemp("model")) as started:
        yield started


@pytest.fixture(scope="session")
def hermes_server(tmp_path_factory, model):
    with hermes(tmp_path_factory.mktemp("hermes"), model.url) as started:
        yield started
