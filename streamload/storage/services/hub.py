"""Repositories and storage buckets on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import quote, unquote, urlsplit

from streamload.errors import StorageError
from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials, require
from streamload.storage.services.hub_snapshot import Snapshot
from streamload.storage.services.service import Get, ListedObject, Service, plain_etag
from streamload.storage.urls import Url

_KINDS = ("datasets", "spaces", "models", "buckets")
_REPOSITORY = r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/|$)"


def _match(url: Url) -> re.Match[str]:
    """Finds the repository's name and revision. A model's URL has its owner where the others have their kind."""
    name = r"[\w.-]+/[\w.-]+" if url.authority in _KINDS else r"[\w.-]+"
    match = re.match(f"(?P<name>{name}){_REPOSITORY}", url.path)
    if url.authority == "buckets" and (not match or match["revision"]):
        raise ValueError(f"{url.name} is not of the form hf://buckets/<owner>/<name>/<path>, which has no revision")
    if not match:
        raise ValueError(f"{url.name} is not of the form hf://datasets/<owner>/<name>[@<revision>]/<path>")
    return match


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


class Hub(Service):
    """A repository or a bucket on the Hub.

    The first reply pins a repository's commit, so that a push changes nothing under a running job. A bucket has no
    commits, and a file's Xet hash is its version.
    """

    signs_for_range = True

    def __init__(self, root: Url, options: Options) -> None:
        match = _match(root)
        self._root = root.path
        self._kind = root.authority if root.authority in _KINDS else "models"
        self._name = match["name"] if root.authority in _KINDS else f"{root.authority}/{match['name']}"
        self._revision, self._commit = quote(unquote(match["revision"] or "main"), safe=""), ""
        self._endpoint = (options.endpoint or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._withholds = not (options.token or options.wants_stored_token) and _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")
        self._is_bucket, self._snapshot = self._kind == "buckets", None
        if _is_set("HF_HUB_OFFLINE"):
            if self._is_bucket:
                raise StorageError(
                    f"cannot read {root.name}: HF_HUB_OFFLINE is set, and huggingface_hub caches no buckets. "
                    "Unset it, or copy the bucket with hf buckets sync and read that folder"
                )
            self._snapshot = Snapshot(root.name, self._kind[:-1], self._name, unquote(self._revision))
            self.offline = self._snapshot.remedy
        if options.anonymous or self._withholds or self._snapshot:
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

    def _at_revision(self, action: str) -> str:
        return action if self._is_bucket else f"{action}/{self._commit or self._revision}"

    def local_copy(self, url: Url) -> str | None:
        return self._snapshot.find(self._inside(url)) if self._snapshot else None

    def locate(self, url: Url) -> str:
        repository = self._name if self._kind == "models" else f"{self._kind}/{self._name}"
        return f"{self._endpoint}/{repository}/{self._at_revision('resolve')}/{quote(self._inside(url))}"

    def identity(self, url: Url) -> str:
        return f"{self._endpoint}/{self._kind}/{self._name}/{self._revision}/{self._inside(url)}"

    def advice(self) -> str:
        withheld = "HF_HUB_DISABLE_IMPLICIT_TOKEN is set, so give storage={'token': True} to send the login's token"
        return withheld if self._withholds else super().advice()

    def observe(self, headers: Mapping[str, str]) -> str | None:
        self._commit = self._commit or quote(headers.get("X-Repo-Commit", ""), safe="")
        return plain_etag(headers.get("X-Xet-Hash" if self._is_bucket else "X-Linked-Etag"))

    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        folder = self._inside(prefix).rpartition("/")[0]
        if self._snapshot:
            listed = (ListedObject(self._root + path, size) for path, size in self._snapshot.listing.items())
            return [each for each in listed if each.path.startswith(prefix.path)]
        tree = f"{self._endpoint}/api/{self._kind}/{self._name}/{self._at_revision('tree')}"
        below = quote(folder, safe="" if self._is_bucket else "/")
        address: str | None = f"{tree}{'/' if folder else ''}{below}?recursive={str(recursive).lower()}"
        found = []
        while address:
            page = await get(partial(str, address))
            try:
                files = [item for item in json.loads(page.body) if item["type"] == "file"]
                found += [
                    ListedObject(self._root + item["path"], item["size"], item["xetHash"] if self._is_bucket else None)
                    for item in files
                ]
            except (ValueError, KeyError, TypeError):
                raise StorageError(f"cannot list {prefix.name}: the reply is not a listing") from None
            # The token goes with this request, so it goes to the endpoint, whichever host the link names.
            address = page.following and f"{address.partition('?')[0]}?{urlsplit(page.following).query}"
        # A bucket takes the folder for the start of a name, so that `train` lists `train2/` too.
        return [each for each in found if each.path.startswith(prefix.path)]


def _find_token() -> Callable[[], str | None]:
    from huggingface_hub import get_token

    return get_token
