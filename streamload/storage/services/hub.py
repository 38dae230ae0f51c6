"""Repositories on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import quote, unquote, urlsplit

from streamload.errors import StorageError
from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials, require
from streamload.storage.services.service import Get, ListedObject, Service, plain_etag
from streamload.storage.urls import Url

_KINDS = ("datasets", "spaces", "models")
_REPOSITORY = r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/|$)"


def _match(url: Url) -> re.Match[str]:
    """Finds the repository's name and revision. A model's URL has its owner where the others have their kind."""
    if url.authority == "buckets":
        raise ValueError(
            f"{url.name} is in one of the Hub's storage buckets, and only its repositories are built in. "
            "Give filesystem=huggingface_hub.HfFileSystem()"
        )
    name = r"[\w.-]+/[\w.-]+" if url.authority in _KINDS else r"[\w.-]+"
    match = re.match(f"(?P<name>{name}){_REPOSITORY}", url.path)
    if not match:
        raise ValueError(f"{url.name} is not of the form hf://datasets/<owner>/<name>[@<revision>]/<path>")
    return match


class Hub(Service):
    """A repository on the Hub. The first reply pins its commit, so that a push changes nothing under a running job."""

    signs_for_range = True

    def __init__(self, root: Url, options: Options) -> None:
        match = _match(root)
        self._root = root.path
        self._kind = root.authority if root.authority in _KINDS else "models"
        self._name = match["name"] if root.authority in _KINDS else f"{root.authority}/{match['name']}"
        self._revision, self._commit = quote(unquote(match["revision"] or "main"), safe=""), ""
        self._endpoint = (options.endpoint or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._withholds = not (options.token or options.wants_stored_token) and (
            os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE")
        )
        if options.anonymous or self._withholds:
            self.credentials = Credentials()
        elif options.token:
            self.credentials = Credentials.of_token(options.token)
        else:
            require("huggingface_hub", "hf")
            self.credentials = Credentials(source=_find_token)

    @classmethod
    def root_of(cls, url: Url) -> Url:
        return url.at(_match(url)[0].rstrip("/") + "/")

    def _inside(self, url: Url) -> str:
        return url.path[len(self._root) :]

    def locate(self, url: Url) -> str:
        repository = self._name if self._kind == "models" else f"{self._kind}/{self._name}"
        return f"{self._endpoint}/{repository}/resolve/{self._commit or self._revision}/{quote(self._inside(url))}"

    def identity(self, url: Url) -> str:
        return f"{self._endpoint}/{self._kind}/{self._name}/{self._revision}/{self._inside(url)}"

    def advice(self) -> str:
        withheld = "HF_HUB_DISABLE_IMPLICIT_TOKEN is set, so give storage={'token': True} to send the login's token"
        return withheld if self._withholds else super().advice()

    def observe(self, headers: Mapping[str, str]) -> str | None:
        self._commit = self._commit or quote(headers.get("X-Repo-Commit", ""), safe="")
        return plain_etag(headers.get("X-Linked-Etag"))

    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        """Lists files without versions, so that opening one follows its redirect once: the Hub limits redirects."""
        folder = self._inside(prefix).rpartition("/")[0]
        tree = f"{self._endpoint}/api/{self._kind}/{self._name}/tree/{self._commit or self._revision}"
        address: str | None = f"{tree}{'/' if folder else ''}{quote(folder)}?recursive={str(recursive).lower()}"
        found = []
        while address:
            page = await get(partial(str, address))
            try:
                files = [item for item in json.loads(page.body) if item["type"] == "file"]
                found += [ListedObject(self._root + item["path"], item["size"]) for item in files]
            except (ValueError, KeyError, TypeError):
                raise StorageError(f"cannot list {prefix.name}: the reply is not a listing") from None
            # The token goes with this request, so it goes to the endpoint, whichever host the link names.
            address = page.following and f"{address.partition('?')[0]}?{urlsplit(page.following).query}"
        return found


def _find_token() -> Callable[[], str | None]:
    from huggingface_hub import get_token

    return get_token
