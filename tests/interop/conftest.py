"""Servers that are slow to start, so the test files share them."""

import uuid

import pytest

from harness.hermes import hermes
from harness.oidc import oidc_provider
from harness.postgres import postgres
from harness.scripted_model import scripted_model
from harness.serve import SelfHosted


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    with scripted_model(tmp_path_factory.mktemp("model")) as started:
        yield started


@pytest.fixture(scope="session")
def hermes_server(tmp_path_factory, model):
    with hermes(tmp_path_factory.mktemp("hermes"), model.url) as started:
        yield started


@pytest.fixture(scope="session")
def provider(tmp_path_factory):
    with oidc_provider(tmp_path_factory.mktemp("oidc")) as started:
        yield started


@pytest.fixture(scope="session")
def database_server(tmp_path_factory):
    with postgres(tmp_path_factory.mktemp("postgres"), fsync="off") as started:
        yield started


@pytest.fixture
def hosted(tmp_path, database_server):
    """A self-hosted gateway on an empty database."""
    return SelfHosted.on(database_server.create(f"t{uuid.uuid4().hex}"), tmp_path)
