"""Rules that make the test server answer as the documentation of a store says."""

import hashlib
import json
import re
from urllib.parse import quote, quote_plus, unquote, urlencode

from tests.storage.server import Reply, Send

COMMIT = "c0ffee" * 6 + "c0de"
DATE = "2026-01-01T00:00:00.000Z"


def as_json(value, headers=()):
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json", **dict(headers)})


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def bucket(server, allows=lambda request: True):
    """The XML interface of GCS and S3, with a bucket for each folder and three keys to a page."""

    def rule(request):
        if not allows(request):
            return Reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        if request.query.get("list-type") != "2":
            return None
        folder, prefix = server.root / request.path[1:], request.query.get("prefix", "")
        keys = [key for key in files_below(folder) if key.startswith(prefix)]
        keys = [key for key in keys if "delimiter" not in request.query or "/" not in key[len(prefix) :]]
        keys = [key for key in keys if key > request.query.get("continuation-token", "")]
        text = "<EncodingType>url</EncodingType>" + "".join(
            f"<Contents><Key>{quote_plus(key)}</Key><Size>{(folder / key).stat().st_size}</Size>"
            f'<ETag>"{(folder / key).stat().st_mtime_ns:x}"</ETag></Contents>'
            for key in keys[:3]
        )
        if keys[3:]:
            text += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{keys[2]}</NextContinuationToken>"
        namespace = "http://doc.s3.amazonaws.com/2006-03-01"
        return Reply(200, f"<ListBucketResult xmlns='{namespace}'>{text}</ListBucketResult>".encode())

    return rule


def hub_bucket(server, content_server, token=None):
    """The bucket `me/box` in the server's folder. Another host serves the files, by the hash of their content."""
    stored = {}

    def described(path):
        data = (server.root / path).read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        stored[f"/{digest}"] = server.root / path, data
        return {"type": "file", "path": path, "size": len(data), "xetHash": digest}

    def content(request):
        path, data = stored[request.path]
        return Send(path) if path.read_bytes() == data else Reply(403)

    content_server.rule = content

    def rule(request):
        if token and request.headers["Authorization"] != f"Bearer {token}":
            return Reply(401)
        if request.path == "/api/buckets/me/box":
            return as_json({"id": "me/box", "private": True, "createdAt": DATE, "size": 0, "totalFiles": 0})
        if match := re.fullmatch(r"/api/buckets/me/box/tree(?:/([^/]+))?", request.target.partition("?")[0]):
            return tree(request, unquote(match[1] or ""))
        if (path := request.path.removeprefix("/buckets/me/box/resolve/")) not in files_below(server.root):
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        file = described(path)
        headers = {"X-Xet-Hash": file["xetHash"], "X-Linked-Size": file["size"], "X-Xet-Refresh-Route": "/unused"}
        return Reply(302, headers={"Location": f"{content_server.url}/{file['xetHash']}", **headers})

    def tree(request, prefix):
        items = {}
        for path in (path for path in files_below(server.root) if path.startswith(prefix)):  # Not by whole folders.
            slash = -1 if request.query.get("recursive") == "true" else path.find("/", len(prefix) + 1)
            item = described(path) if slash < 0 else {"type": "directory", "path": path[:slash]}
            items[item["path"]] = item
        return paged(server, request, list(items.values()))

    return rule


def paged(server, request, items):
    start = int(request.query.get("cursor", 0))
    following = f"{server.url}{request.target.partition('?')[0]}?{urlencode(request.query | {'cursor': start + 3})}"
    return as_json(items[start : start + 3], {"Link": f'<{following}>; rel="next"'} if items[start + 3 :] else {})


def hub(server, content_server, token=None):
    """The data set `me/set.v1` in the server's folder, with its files behind redirects to another host.

    A redirect is signed for the `Range` that it was asked with, if any.
    """

    def signed(request):
        return Reply(403) if request.query.get("Range") not in (None, request.headers["Range"]) else None

    content_server.rule = signed

    def rule(request):
        if token and request.headers["Authorization"] != f"Bearer {token}":
            return Reply(401, headers={"X-Error-Code": "GatedRepo"})
        target = request.target.partition("?")[0]
        if target.startswith("/api/datasets/me/set.v1/revision/"):
            return as_json({"id": "me/set.v1", "sha": COMMIT})
        repository, _, rest = target.partition("/tree/" if target.startswith("/api/") else "/resolve/")
        revision, _, path = map(unquote, rest.partition("/"))
        known = repository.endswith("/datasets/me/set.v1") and revision in ("main", "refs/pr/1", COMMIT)
        if not known or not (server.root / path).exists():
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if target.startswith("/api/"):
            return tree(request, server.root / path)
        if path.endswith(".json"):
            return Send(server.root / path, {"X-Repo-Commit": COMMIT})
        etag = hashlib.sha256((server.root / path).read_bytes()).hexdigest()
        location = f"{content_server.url}/{quote(path)}?Signature=x"
        location += f"&Range={quote(request.headers['Range'])}" if "Range" in request.headers else ""
        linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": (server.root / path).stat().st_size}
        return Reply(302, headers={"Location": location, "X-Repo-Commit": COMMIT, **linked})

    def tree(request, folder):
        if not folder.is_dir():
            return Reply(404)
        paths = sorted(folder.rglob("*") if request.query["recursive"] == "true" else folder.iterdir())
        items = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(server.root)),
                "size": path.stat().st_size,
                "oid": COMMIT,
            }
            for path in paths
        ]
        return paged(server, request, items)

    return rule
