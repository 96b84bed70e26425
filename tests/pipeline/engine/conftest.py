import pytest
from experiments import CLASSIC_CONFIG, create_trained_project


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory):
    """The preset `classic` with few proposals, because the engine's tests check no accuracy."""
    config = CLASSIC_CONFIG.replace("limit = 60", "limit = 10")
    return create_trained_project(tmp_path_factory.mktemp("trained_classic_small"), config)
