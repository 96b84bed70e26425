import pytest
from experiments import CLASSIC_CONFIG, SHARED_CONFIG, create_trained_project
from released_models import detection_plugin_path  # noqa: F401

FASTER_CONFIG = (
    SHARED_CONFIG.replace('"shared"', '"faster"')
    + """
[finetune]
steps = 3
[heads]
width = 16
[rpn]
steps = 3
width = 16
"""
)


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory):
    """The preset `classic`, trained once per session. Tests must not modify it."""
    return create_trained_project(tmp_path_factory.mktemp("trained_classic"), CLASSIC_CONFIG)


@pytest.fixture(scope="session")
def trained_shared_project(tmp_path_factory):
    """The preset `shared`, trained once per session. Tests must not modify it."""
    return create_trained_project(tmp_path_factory.mktemp("trained_shared"), SHARED_CONFIG)


@pytest.fixture(scope="session")
def trained_faster_project(tmp_path_factory):
    """The preset `faster`, trained for three steps once per session. Tests must not modify it."""
    return create_trained_project(tmp_path_factory.mktemp("trained_faster"), FASTER_CONFIG)


@pytest.fixture
def untrained_project(trained_project, tmp_path):
    """A copy of `trained_project` without its cache and model."""
    return trained_project.copy(tmp_path / "untrained", with_results=False)


@pytest.fixture
def project(trained_project, tmp_path):
    """A copy of `trained_project` whose run history refers to the copied dataset only."""
    project = trained_project.copy(tmp_path / "classic")
    for record_path in project.cache_directory.glob("ledger/*/*/*.finished"):
        record_path.unlink()
    assert project.run_and_list_steps("train", "-o", project.model_path) == []
    return project


@pytest.fixture
def shared_project(trained_shared_project, tmp_path):
    """A copy of `trained_shared_project`."""
    return trained_shared_project.copy(tmp_path / "shared")


@pytest.fixture
def narrow_fc_layers(monkeypatch):
    """Give a new fc6 and fc7 256 outputs in this process: at 4,096, each fine-tuning run writes 80 MB."""
    for module in ("finetune", "backbones.validation"):
        monkeypatch.setattr(f"rcnn.stages.{module}.FC_WIDTH", 256)
