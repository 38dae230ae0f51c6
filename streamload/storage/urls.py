"""The parts of a URL, and the forms of it that hold no secret."""

import re
from typing import NamedTuple

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[etpvrsi]|sip|spr|srt|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(r"[?&](sig|(x-(amz|goog)-)?signature)=", re.IGNORECASE)


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


class Url(NamedTuple):
    """A URL in parts, spelt as it was given. `str` gives all of it, and `repr` leaves out the secrets."""

    scheme: str
    authority: str
    path: str
    """Without the first slash. Percent-encoded for HTTP, and the key as it is for other schemes."""
    query: str = ""
    """With its question mark. Only HTTP has one: elsewhere that is a wildcard, or part of a key."""

    @classmethod
    def parse(cls, url: str) -> "Url":
        scheme, _, rest = url.partition("://")
        scheme, mark, query = scheme.lower(), "", ""
        if scheme in ("http", "https"):
            rest, mark, query = rest.partition("#")[0].partition("?")
        authority, _, path = rest.partition("/")
        return cls(scheme, authority, path, mark + query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}/{self.path}{self.query}"

    def __repr__(self) -> str:
        return self.name

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def name(self) -> str:
        """The URL without credentials or query, as messages show it."""
        user, _, host = self.authority.rpartition("@")
        return f"{self.scheme}://{host if self.is_web or ':' in user else self.authority}/{self.path}"

    @property
    def unsigned(self) -> str:
        """The URL without its signature. It tells objects apart, and stays the same when one is signed anew."""
        kept = self.query[1:].split("&")
        if _SIGNATURE.search(self.query):  # Else a short name such as `sp` may well choose the object.
            kept = [item for item in kept if not _SIGNING.fullmatch(item.partition("=")[0])]
        return f"{self.name}?{'&'.join(kept)}"

    def at(self, path: str) -> "Url":
        """The same URL with another path."""
        return self._replace(path=path)
