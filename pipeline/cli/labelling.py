"""The label command."""

import sys
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline.cli.options import RunOption, SetOption, create_app
from pipeline.cli.process import print_result
from pipeline.common.logging import logger

commands = create_app()


@commands.command("label")
def run_label(
    run_directory: RunOption,
    images: Annotated[
        Path | None, Argument(metavar="[IMAGES]", help="Unlabelled or partly labelled. By default, the run's own.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="By default, any free port.")] = 0,
    config: Annotated[str | None, Option("--config", metavar="C", help="What to train with; by default, fast.")] = None,
    overrides: SetOption = None,
    ignores_labels: Annotated[
        bool, Option("--unlabelled", help="Take no labels from directory names or tables.")
    ] = False,
    opens_browser: Annotated[bool, Option("--browser/--no-browser", help="Open the page in a browser.")] = True,
) -> None:
    """Label images on a local page that learns as you go, then train and export there."""
    from pipeline.server.labelling import serve_session
    from pipeline.services.labelling.session import open_session

    def announce_url(url: str) -> None:
        print_result(url)
        sys.stdout.flush()
        logger.info("Open that address to label. Each decision is saved at once, and Ctrl+C stops the server.")
        if opens_browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    with open_session(run_directory, images, config, overrides, ignores_labels) as session:
        project = session.project
        if project.initial_labels and not project.settings.extends_run:
            logger.info(f"{project.description} To start without them, add --unlabelled.")
        serve_session(session, port, announce_url)
