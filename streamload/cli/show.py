"""`streamload show`."""

from contextlib import suppress

import click

from streamload.cli.source import ROOT, ReadArguments, reads_source
from streamload.cli.terminal import print_json, say
from streamload.dataset.files import Files
from streamload.looking.page import dataset_page


@click.command()
@reads_source("--format", "-f")
@click.option("--output", "-o", metavar="FILE", required=True, help="The HTML file to write.")
@ROOT
def show(source: ReadArguments, as_json: bool, output: str, root: str | None) -> None:
    """Write the first samples as one HTML page.

    It has their pictures, masks, boxes, sound, clips and text, and needs no other file.

    \b
    Example:
      streamload show 'shards/*.tar' --output samples.html
    """
    if isinstance(data := source.dataset(), Files):
        with suppress(ValueError):  # Its folders need not be classes.
            data = labelled if len((labelled := source.files(label="parent")).classes) > 1 else data
    (page := dataset_page(data, root)).save(output)
    if as_json:
        print_json({"output": output})
    else:
        say(f"{page.title}: {output}")
