"""The options that say what to read, which every command takes."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import click

from streamload.cli.terminal import reporting
from streamload.dataset.dataset import Dataset, OnError
from streamload.dataset.files import Files, files
from streamload.dataset.read import read
from streamload.errors import NotFoundError
from streamload.formats.discovery.names import FOR_MEDIA, READERS
from streamload.formats.reader import Limits

ROOT = click.option("--root", metavar="FOLDER", help="The folder or URL below which rows' paths of media lie.")


@dataclass(frozen=True, kw_only=True)
class ReadArguments:
    """The arguments of `read`, as the command line gave them."""

    paths: tuple[str, ...]
    format: str | None
    split: str | None
    columns: tuple[str, ...] | None
    csv: dict[str, Any] | None
    cache: str | None
    storage: dict[str, Any] | None
    allow_pickle: bool
    limits: Limits

    def dataset(self, on_error: OnError = "raise") -> Dataset:
        """The shards, or where the paths have none, the images, recordings and videos."""
        try:
            return read(**vars(self), on_error=on_error)
        except (NotFoundError, ValueError) as error:
            if FOR_MEDIA not in str(error):
                raise
        return self.files()

    def files(self, label: Literal["parent"] | None = None) -> Files:
        return files(self.paths, label=label, split=self.split, cache=self.cache, storage=self.storage)


def key_values(option: str, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Parses an option's KEY=VALUE pairs. A value is read as JSON if it can be, and as text otherwise."""
    found = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"{option} takes KEY=VALUE")  # what was given may be a secret, so it is not shown
        try:
            found[key] = json.loads(text)
        except ValueError:
            found[key] = text
    return found


def _csv(pairs: tuple[str, ...]) -> dict[str, Any]:
    """Also takes the forms that need no quotes in a shell: `names=a,b`, `types=id:str,n:int` and `separator=\\t`."""
    settings = key_values("--csv", pairs)
    if isinstance(names := settings.get("names"), str):
        settings["names"] = names.split(",")
    if isinstance(types := settings.get("types"), str):
        types = dict(item.rpartition(":")[::2] for item in types.split(","))
    if isinstance(types, dict):
        known = {kind.__name__: kind for kind in (str, int, float, bool)}
        settings["types"] = {name: known.get(str(kind), kind) for name, kind in types.items()}
    if settings.get("separator") == "\\t":
        settings["separator"] = "\t"
    return settings


def _limits(pairs: tuple[str, ...]) -> Limits:
    settings = key_values("--limit", pairs)
    if unknown := settings.keys() - vars(Limits()).keys():
        raise ValueError(f"there is no limit {min(unknown)!r}; there are {', '.join(vars(Limits()))}")
    return Limits(**settings)


def reads_source(*format_flags: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the shared options to a command, whose function then gets `ReadArguments` and `as_json` first."""
    parameters = [
        click.argument("paths", metavar="PATH...", nargs=-1, required=True),
        click.option(
            *format_flags,
            "format",
            type=click.Choice(list(READERS)),
            metavar="NAME",
            help=f"The shards' format, where their names do not tell it: {', '.join(READERS)}.",
        ),
        click.option("--split", metavar="NAME", help="Read this split of a folder, such as train, or all of them."),
        click.option("--columns", "-c", multiple=True, metavar="A,B", help="Read these fields only."),
        click.option("--csv", multiple=True, metavar="KEY=VALUE", help="For CSV: names, separator, quote or types."),
        click.option("--storage", multiple=True, metavar="KEY=VALUE", help="A store's option, such as endpoint=URL."),
        click.option("--cache", metavar="FOLDER", help="Keep remote shards in this folder."),
        click.option("--limit", multiple=True, metavar="KEY=VALUE", help="Move a limit: sample, nesting or window."),
        click.option("--allow-pickle", is_flag=True, help="Load pickles, which can run any code."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(as_json: bool, **options: Any) -> None:
            with reporting(as_json):
                source = ReadArguments(
                    paths=options.pop("paths"),
                    format=options.pop("format"),
                    split=options.pop("split"),
                    columns=tuple(name for names in options.pop("columns") for name in names.split(",")) or None,
                    csv=_csv(options.pop("csv")) or None,
                    cache=options.pop("cache"),
                    storage=key_values("--storage", options.pop("storage")) or None,
                    allow_pickle=options.pop("allow_pickle"),
                    limits=_limits(options.pop("limit")),
                )
                command(source, as_json, **options)

        decorated: Callable[..., None] = run
        for parameter in reversed(parameters):
            decorated = parameter(decorated)
        return decorated

    return decorate
