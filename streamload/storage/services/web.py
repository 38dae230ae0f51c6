"""Plain HTTP servers. Folders and globs work where the server has index pages."""

import base64
import html
import os
import re
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from streamload.errors import StorageError
from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials
from streamload.storage.services.service import Get, ListedObject, Service
from streamload.storage.urls import Url

if TYPE_CHECKING:
    from yarl import URL

_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_DEEPEST = 32


class Web(Service):
    """A plain HTTP server, whose index pages serve as listings."""

    def __init__(self, root: Url, options: Options) -> None:
        self.credentials = Credentials.of_token(options.token)
        hubs = "huggingface.co", "hf.co", urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc
        self.signs_for_range = root.authority.rpartition("@")[2] in hubs
        user, _, password = root.authority.rpartition("@")[0].partition(":")
        self._login = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode() if user else None

    @classmethod
    def host_of(cls, url: Url, options: Options) -> str:
        usual_port = ":443" if url.scheme == "https" else ":80"
        return f"{url.scheme}://{url.authority.rpartition('@')[2].lower().removesuffix(usual_port)}"

    def locate(self, url: Url) -> str:
        return url.name + url.query

    def authorize(self, url: "URL", headers: dict[str, str]) -> None:
        if self._login:
            headers["authorization"] = f"Basic {self._login}"
        super().authorize(url, headers)

    def advice(self) -> str:
        return ""

    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        found, folders = [], [prefix.path[: prefix.path.rfind("/") + 1]]
        while folders:
            for path in await self._links(get, prefix.at(folders.pop())):
                if not path.endswith("/"):
                    found.append(ListedObject(path))
                elif recursive and unquote(path).startswith(unquote(prefix.path)) and path.count("/") < _DEEPEST:
                    folders.append(path)
        return found

    async def _links(self, get: Get, folder: Url) -> set[str]:
        """The paths directly inside the folder that its index page links to."""
        advice = (
            f"cannot list {folder.name}: its server gives no index page. Name the shards instead, in a list or "
            "with a brace pattern such as train-{000..127}.tar"
        )
        try:
            page = await get(partial(self.locate, folder))
        except StorageError as error:
            raise type(error)(f"{advice} ({error})") from None
        if "html" not in page.content_type:
            raise StorageError(advice)
        paths = set()
        for double, single in _LINK.findall(page.body.decode(errors="replace")):
            with suppress(ValueError):
                link = urljoin(folder.name, html.unescape(double or single))
                if link.startswith(folder.name) and re.fullmatch(r"[^/?#]+/?", name := link[len(folder.name) :]):
                    paths.add(folder.path + name)
        return paths
