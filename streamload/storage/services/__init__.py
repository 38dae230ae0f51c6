"""What differs between remote stores: addresses, credentials and listings. One store a file."""

import re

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


class Services:
    """A data set's services, one for each host, bucket or repository. A copy starts afresh, without credentials."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._made: dict[Url, Service] = {}

    def __reduce__(self) -> tuple[type["Services"], tuple[Options]]:
        return Services, (self._options,)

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
        root = kind.root_of(url)
        if root not in self._made:
            self._made[root] = kind(root, self._options)
        return self._made[root]
