import subprocess
import sys

import pytest


def run_command(statement):
    script = (
        "import os, resource; from pipeline.cli.process import run_process\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"run_process(lambda: (os.write(2, b'Check failed: size > 0'), {statement}))"
    )
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize(("statement", "expected"), [("os.abort()", "Aborted"), ("os.kill(os.getpid(), 9)", "killed")])
def test_a_native_crash_prints_its_reason(statement, expected):
    process = run_command(statement)
    assert process.returncode < 0
    assert expected in process.stderr
    assert "Check failed: size > 0" in process.stderr


def test_native_output_is_hidden_after_a_normal_exit():
    process = run_command("None")
    assert (process.returncode, process.stderr) == (0, "")
