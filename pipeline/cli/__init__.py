"""The command line: options, printing and exit status."""

from pipeline.cli.app import main
from pipeline.cli.training import stage1_app, stage2_app

__all__ = ["main", "stage1_app", "stage2_app"]
