import shutil

import hypothesis
import pytest

from pipeline.common.environment import apply_default_environment
from pipeline.common.logging import log_to_stderr

# As the command line does, so that runs in this process and in subprocesses give the same weights.
apply_default_environment()

import tiny  # noqa: E402 (it imports NumPy, which reads the environment)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _log_to_stderr():
    with log_to_stderr(force=True):
        yield


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    return tiny.write_classes(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def finished_run(data_directory, tmp_path_factory):
    """A shared run of all three stages. Tests that modify it use `run_directory`."""
    return tiny.train_run(data_directory, tmp_path_factory.mktemp("finished") / "run", evaluate=True).run


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")
