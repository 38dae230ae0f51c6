"""Amazon S3, and stores that speak its protocol."""

import hashlib
import hmac
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote_plus, urlencode

from streamload.errors import StorageError
from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials
from streamload.storage.services.s3_address import BucketAddress
from streamload.storage.services.service import Get, ListedObject, Service, parse_listing, plain_etag
from streamload.storage.urls import Url

if TYPE_CHECKING:
    from yarl import URL

_NO_PAYLOAD = hashlib.sha256().hexdigest()
_REGION = re.compile(
    r"<Region>([a-z0-9-]+)</Region>|<Endpoint>[^<]*\bs3[.-](?:dualstack\.)?([a-z]{2}(?:-[a-z]+)+-\d+)\.amazonaws\."
)


class AccessKeys(NamedTuple):
    """The AWS credentials that sign a request. Their repr hides them."""

    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "AccessKeys(...)"


class S3(Service):
    """A bucket in S3. botocore finds credentials, but does not sign, because its debug log would show the token."""

    own_options = "access_key_id", "profile", "region", "virtual_hosted"

    def __init__(self, root: Url, options: Options) -> None:
        if options.requester_pays not in (False, True, "requester"):
            raise ValueError("for S3, storage['requester_pays'] must be True or False")
        self._options, self._address = options, BucketAddress(root.authority, options)
        self.ca_file = self._address.ca_file
        if options.anonymous:
            self.credentials = Credentials()
        elif options.access_key_id and options.secret_access_key:
            keys, token = partial(AccessKeys, options.access_key_id, options.secret_access_key), options.session_token
            if callable(token):
                self.credentials = Credentials(source=lambda: lambda: keys(token()))
            else:
                self.credentials = Credentials(keys(token))
        else:
            self.credentials = Credentials(source=partial(_find_keys, options.profile))

    def locate(self, url: Url) -> str:
        return f"{self._address.url()}/{quote(url.path)}"

    def identity(self, url: Url) -> str:
        return f"{self._address.endpoint} {url.name}"

    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        return await list_bucket(get, self._address.url, prefix, recursive)

    def authorize(self, url: "URL", headers: dict[str, str]) -> None:
        if self._options.requester_pays:
            headers["x-amz-request-payer"] = "requester"
        if keys := self.credentials.value:
            _sign(url, headers, keys, self._address.region)

    def recover(self, status: int, headers: Mapping[str, str], code: str, body: bytes) -> bool:
        told = _REGION.search(body.decode(errors="replace"))
        region = headers.get("x-amz-bucket-region") or (told[1] or told[2] if told else "")
        has_moved = status in (301, 307, 400) and re.fullmatch(r"[a-z0-9-]+", region) is not None
        if has_moved:
            self._address.region = region
        return super().recover(status, headers, code, body) or has_moved

    def advice(self) -> str:
        unused = "S3 takes a token only with the keys whose session it belongs to" if self._options.token else ""
        return super().advice() or unused


async def list_bucket(get: Get, address: Callable[[], str], prefix: Url, recursive: bool) -> list[ListedObject]:
    """Pages through ListObjectsV2, which Google Cloud Storage speaks too."""
    query = {"list-type": "2", "encoding-type": "url", "prefix": prefix.path}
    if not recursive:
        query["delimiter"] = "/"
    found = []
    while True:
        page = await get(lambda: f"{address()}?{urlencode(sorted(query.items()), quote_via=quote)}")
        root = parse_listing(page, prefix, "ListBucketResult")
        decode = unquote_plus if root.findtext("{*}EncodingType") == "url" else str
        for item in root.iterfind("{*}Contents"):
            path, size = decode(item.findtext("{*}Key", "")), item.findtext("{*}Size")
            found.append(ListedObject(path, int(size) if size else None, plain_etag(item.findtext("{*}ETag"))))
        if root.findtext("{*}IsTruncated") != "true":
            return found
        token = root.findtext("{*}NextContinuationToken")
        if not token or token == query.get("continuation-token"):
            raise StorageError(f"cannot list {prefix.name}: the store cut the listing short, and gave no next page")
        query["continuation-token"] = token


def _find_keys(profile: str | None) -> Callable[[], AccessKeys] | None:
    from botocore.session import Session

    found = Session(profile=profile).get_credentials()
    return found and (lambda: AccessKeys(*found.get_frozen_credentials()[:3]))


def _sign(url: "URL", headers: dict[str, str], keys: AccessKeys, region: str) -> None:
    """Signature Version 4, for a GET whose path and query are already in canonical form."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers |= {"host": url.host_port_subcomponent or "", "x-amz-content-sha256": _NO_PAYLOAD, "x-amz-date": now}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    names = sorted(name for name in headers if name == "host" or name.startswith("x-amz-"))
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names)
    request = "\n".join(["GET", url.raw_path, url.raw_query_string, lines, ";".join(names), _NO_PAYLOAD])
    scope = [now[:8], region, "s3", "aws4_request"]
    statement = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()])
    signature = f"AWS4{keys.secret_key}".encode()
    for step in [*scope, statement]:
        signature = hmac.digest(signature, step.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{'/'.join(scope)}, "
        f"SignedHeaders={';'.join(names)}, Signature={signature.hex()}"
    )
