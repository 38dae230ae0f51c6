"""What the HTTP client needs to know about a store."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias
from xml.etree import ElementTree

from streamload.errors import StorageError
from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials
from streamload.storage.urls import Url

if TYPE_CHECKING:
    from yarl import URL


class Reply(NamedTuple):
    """A whole small HTTP reply, such as one page of a listing."""

    body: bytes
    content_type: str
    following: str | None
    """The next page, from the `Link` header."""


class ListedObject(NamedTuple):
    """An object as a store's listing describes it."""

    path: str
    size: int | None = None
    version: str | None = None


Get: TypeAlias = Callable[[Callable[[], str]], Awaitable[Reply]]
"""Reads a page, given a function for its address: that may move between attempts."""


class Service(ABC):
    """One host, bucket or repository. It lasts as long as its data set, and holds no connection."""

    own_options: ClassVar[tuple[str, ...]] = ()
    """The options that mean nothing to any other store."""
    credentials: Credentials[Any]
    headers: Mapping[str, str]
    """The user's, where they are meant for this store."""
    caveat = ""
    """Why some of the user's options are not used here, to add to a refusal."""
    offline = ""
    """If local copies stand in for the store: why, and what to do about a file that is not found."""
    has_replied = False
    ca_file: str | None = None
    """Certificates that the cloud's own settings tell to trust."""
    signs_for_range = False
    """A redirect is valid only for the `Range` that was asked for, so it is to be asked for without one."""

    @abstractmethod
    def __init__(self, root: Url, options: Options) -> None: ...

    @classmethod
    def root_of(cls, url: Url) -> Url:
        """The part of the URL that one service stands for."""
        return Url(url.scheme, url.authority, "")

    @classmethod
    def host_of(cls, url: Url, options: Options) -> str | None:
        """The host that a URL chooses, or None if the options or the cloud itself fix where its requests go."""
        return None

    @abstractmethod
    def locate(self, url: Url) -> str:
        """The object's HTTP address."""

    def local_copy(self, url: Url) -> str | None:
        """The path to read in place of the object, if the store must not be asked. It raises if there is none then."""
        return None

    def identity(self, url: Url) -> str:
        """Names the object in a cache."""
        return Url.parse(self.locate(url)).unsigned

    @abstractmethod
    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        """At least the objects whose path starts so. Unless recursive, those in deeper folders are not needed."""

    def authorize(self, url: "URL", headers: dict[str, str]) -> None:
        """Adds credentials to a request for the store's own host. Headers have lower-case names."""
        if token := self.credentials.value:
            headers.setdefault("authorization", f"Bearer {token}")

    def observe(self, headers: Mapping[str, str]) -> str | None:
        """Sees each reply of the store's own host, and may tell the object's version from it."""
        return None

    def recover(self, status: int, headers: Mapping[str, str], code: str, body: bytes) -> bool:
        """Whether a refused request may pass when it is made anew. `body` is the start of the refusal's."""
        return (status in (401, 403) or code in ("ExpiredToken", "TokenRefreshRequired")) and self.credentials.expire()

    def advice(self) -> str:
        """What to add to a 401 or 403."""
        return "no credentials were sent, as none were given or found" if self.credentials.value is None else ""


def plain_etag(etag: str | None) -> str | None:
    """An ETag without quotes or the weak mark, so that a listing's and a header's compare equal."""
    return (etag or "").removeprefix("W/").strip('"') or None


def parse_listing(page: Reply, prefix: Url, tag: str) -> ElementTree.Element:
    """The XML of a listing. It raises unless the root has this tag."""
    try:
        root = ElementTree.fromstring(page.body)
    except ElementTree.ParseError:
        root = None
    if root is None or root.tag.rpartition("}")[2] != tag:
        raise StorageError(f"cannot list {prefix.name}: the reply is not a listing; is the endpoint right?")
    return root
