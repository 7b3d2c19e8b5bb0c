"""The library leaves its host process unchanged, and the command line owns its process."""

import os
import subprocess
import sys

import pytest
import tiny

from pipeline.common.environment import get_default_environment, use_default_environment

CHECK_HOST_STATE = """
import logging, os, sys

def get_host_state():
    loggers = logging.getLogger(), logging.getLogger("pipeline")
    return dict(os.environ), [(logger.level, list(logger.handlers)) for logger in loggers]

initial_state = get_host_state()
import pipeline
assert get_host_state() == initial_state, "import"
try:
    pipeline.train("missing", "run")
except pipeline.UserError:
    assert get_host_state() == initial_state, "train"
    print("unchanged")
"""
LOG_FROM_TWO_LIBRARIES = """
import logging
from pipeline.cli.process import run_process

def log_messages():
    library_logger = logging.getLogger("library")
    library_logger.addHandler(logging.StreamHandler())
    library_logger.error("from a library")
    logging.getLogger("pipeline").info("from stagefit")

run_process(log_messages)
"""


@pytest.fixture
def _unset_default_environment(monkeypatch):
    for name in get_default_environment():
        monkeypatch.delenv(name, raising=False)


def run_python(code, working_directory):
    environment = os.environ | {"PYTHONPATH": str(tiny.ROOT), "STAGEFIT_DEBUG": ""}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=working_directory, env=environment)


@pytest.mark.usefixtures("_unset_default_environment")
def test_import_and_call_restore_environment_and_logging(tmp_path):
    process = run_python(CHECK_HOST_STATE, tmp_path)
    assert process.stdout == "unchanged\n", process.stderr


@pytest.mark.usefixtures("_unset_default_environment")
def test_defaults_apply_inside_the_block_and_keep_user_values(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "0")
    initial_variables = dict(os.environ)
    with use_default_environment():
        assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0"
    assert dict(os.environ) == initial_variables


def test_command_line_prints_only_its_own_log_records(tmp_path):
    assert run_python(LOG_FROM_TWO_LIBRARIES, tmp_path).stderr == "from stagefit\n"
