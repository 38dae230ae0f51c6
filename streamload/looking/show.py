"""`show`. What makes the page is imported on the first call, since a training job never needs it."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamload.looking.page import Page


def show(data: Any, path: str | os.PathLike[str] | None = None) -> "Page | None":
    """Makes one HTML page of a batch, or of a data set's first samples, which needs no other file and runs no script.

    It has pictures with their masks and boxes, clips, spectrograms, text, a map of the padding or packing, and sound
    where the data set tells its rate. Floats are stretched to their range.

    Args:
        data: A batch on any device, a `Dataset`, or what `Loader` would make one of.
        path: The file to write. Without it, the result is a page that a notebook displays.
    """
    from streamload.looking.page import page_of

    if path is None:
        return page_of(data)
    page_of(data).save(path)
    return None
