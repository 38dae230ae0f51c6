"""What differs between remote stores: addresses, credentials and listings. One store a file."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from streamload.storage.options import Options
from streamload.storage.services.azure import Azure
from streamload.storage.services.gcs import Gcs
from streamload.storage.services.hub import Hub
from streamload.storage.services.s3 import S3
from streamload.storage.services.service import Service
from streamload.storage.services.web import Web
from streamload.storage.urls import Url

_SCHEMES: dict[str, type[Service]] = {
    "http": Web,
    "https": Web,
    "s3": S3,
    "s3a": S3,
    "gs": Gcs,
    "gcs": Gcs,
    "az": Azure,
    "abfs": Azure,
    "abfss": Azure,
    "hf": Hub,
}
_CLOUD_OPTIONS = (*S3.own_options, *Gcs.own_options, *Azure.own_options)


class Services:
    """A data set's services, one for each host, bucket or repository, and which of them get the options' secrets."""

    def __init__(self, options: Options) -> None:
        self._options, self._elsewhere = options, replace(options, token=None, headers={}, endpoint=None)
        self._made: dict[tuple[Url, bool, bool], Service] = {}
        self._hosts: set[str | None] = {options.endpoint and Web.host_of(Url.parse(options.endpoint), options)}
        self._kinds = {kind for kind in _SCHEMES.values() if options.given(kind.own_options)}
        """The clouds that the program has named, by a URL or by an option that only they have."""

    def __copy__(self) -> "Services":
        """One that shares the services, and so a pinned commit, but may come to trust more."""
        other = Services(self._options)
        other._made, other._hosts, other._kinds = self._made, set(self._hosts), set(self._kinds)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": {}}  # Another process finds its own credentials.

    def trust(self, urls: Iterable[Url]) -> None:
        """Notes URLs that the program has named, unlike those that rows or indexes hold."""
        for root in {Url(url.scheme, url.authority, "") for url in urls if url.scheme in _SCHEMES}:
            kind = _SCHEMES[root.scheme]
            if kind is not Web:
                self._kinds.add(kind)
            self._hosts.add(kind.host_of(root, self._options))

    def is_named(self, url: Url) -> bool:
        return Web.host_of(url, self._options) in self._hosts

    def any_is_offline(self) -> bool:
        return any(service.offline for service in self._made.values())

    def of(self, url: Url) -> Service:
        kind = _SCHEMES.get(url.scheme)
        if kind is None:
            raise ValueError(
                f"cannot read {url.scheme}:// URLs; the schemes are file, {', '.join(_SCHEMES)}. "
                f"For another, give filesystem=fsspec.filesystem({url.scheme!r}, ...)"
            )
        if not url.authority:
            raise ValueError(f"{url.name} names no host or bucket")
        # A password with a slash in it passes for a port and a path, so these messages leave the URL out.
        if not url.is_web and ":" in url.authority:
            raise ValueError(f"give credentials and an endpoint in storage=, not in the {url.scheme}:// URL")
        if not url.is_web and re.search(r"[?&](sig|[\w-]*signature)=", url.path, re.IGNORECASE):
            raise ValueError(
                f"a signature does not belong in a {url.scheme}:// URL. Give the https:// URL with it, or for Azure "
                "storage={'sas_token': ...}"
            )
        if not re.fullmatch(r"(.*@)?([^:@]+|\[.+\])(:\d*)?", url.authority):
            raise ValueError("a URL has no valid host and port; in a password, write / ? # as %2F %3F %23")
        if not url.is_web and re.search(r"[?#\\]", url.authority):  # In an HTTP address, these would end the host.
            raise ValueError(f"a {url.scheme}:// URL has no valid name of a bucket")
        return self._service(kind, kind.root_of(url))

    def _service(self, kind: type[Service], root: Url) -> Service:
        # The token, headers and endpoint are for the clouds that were named. If none was, the endpoint may be any's.
        is_meant = kind is Web or kind in self._kinds or bool(self._options.endpoint and not self._kinds)
        options = self._options if is_meant else self._elsewhere
        host = kind.host_of(root, options)
        is_stranger = host is not None and host not in self._hosts
        if (key := (root, is_meant, is_stranger)) not in self._made:
            options = replace(self._elsewhere, anonymous=True) if is_stranger else options
            self._made[key] = service = kind(root, options)
            service.headers = options.headers
            if is_stranger or (not is_meant and self._options.given(["token", "headers", "endpoint"])):
                service.caveat = f"credentials go only where the program names, so give the decoder root={root.name!r}"
            elif unused := self._options.given(name for name in _CLOUD_OPTIONS if name not in kind.own_options):
                service.caveat = f"{root.scheme}:// does not use the storage's {', '.join(unused)}"
        return self._made[key]
