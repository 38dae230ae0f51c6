"""The `streamload` command."""

import click

from streamload.cli.bench import bench
from streamload.cli.convert import convert
from streamload.cli.inspect import inspect
from streamload.cli.show import show
from streamload.cli.verify import verify

__all__ = ["main"]


@click.group(commands=[inspect, show, verify, convert, bench], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streamload")
def main() -> None:
    """Look at, check, convert and time data for streamload.

    A PATH is a file, a folder, a glob, a brace pattern or a URL.

    \b
    Exit codes:
      0    all is well
      1    data is damaged, or could not be read or written
      2    a mistake in the command, such as a path that matches nothing
      130  interrupted
    """
