"""A user's function as a decoder."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from streamload import arguments
from streamload.data.block import Key
from streamload.errors import brief
from streamload.media.decoder import Decoder, Encoded, check_store
from streamload.media.draws import Draws


class Function(Decoder):
    """Calls a function with each open file. With `ranges`, only what it reads of a remote one is fetched."""

    def __init__(self, function: Callable[[BinaryIO], Any], *, ranges: bool) -> None:
        super().__init__(None)
        self._function, self.reads_ranges = function, ranges

    def decode(self, encoded: Encoded, fields: Mapping[Any, Any], draws: Draws) -> Any:
        file = encoded.open()  # It holds nothing that needs closing, and a lazy result may still read it.
        try:
            value = self._function(file)
            if isinstance(value, Mapping):  # numpy's npz reads each array when it is asked for.
                value = dict(value)
        except MemoryError:
            raise
        except Exception as error:  # Its own kind may not survive the way from a worker process.
            raise ValueError(f"{_name(self._function)} raised {error!r}") from error
        finally:
            check_store(file)
        if value is None:
            raise ValueError(f"{_name(self._function)} returned None, and not the decoded value")
        return value

    def join(self, members: list[Any]) -> Any:
        return super().join(members) if all(isinstance(each, np.ndarray) for each in members) else members


def _name(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def checked_decoders(verb: str, decoders: object, *, ranges: bool | None = None) -> dict[Key, Decoder]:
    """The argument of `decode` or `probe`. Functions are taken if `ranges` says how they read remote files."""
    if not isinstance(decoders, Mapping):
        raise TypeError(f"{verb} takes a dict from field to decoder, such as {{'jpg': Image()}}, not {brief(decoders)}")
    checked = {}
    for name in arguments.fields("decoders", list(decoders)):
        decoder = decoders[name]
        is_ours = isinstance(decoder, type) and issubclass(decoder, Decoder)  # Its call was forgotten.
        if callable(decoder) and ranges is not None and not is_ours:
            if inspect.iscoroutinefunction(decoder) or inspect.isgeneratorfunction(decoder):
                raise TypeError(f"the decoder for {name!r} must be a plain function that returns the decoded value")
            decoder = Function(decoder, ranges=ranges)
        if not isinstance(decoder, Decoder):
            kinds = "Audio(), Image() or Video()" + ", or a function of an open file" * (ranges is not None)
            raise TypeError(f"the decoder for {name!r} must be {kinds}, not {brief(decoder)}")
        checked[name] = decoder
    return checked
