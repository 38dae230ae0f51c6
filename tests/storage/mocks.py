"""Rules that make the test server answer as the documentation of a store says."""

import hashlib
import json
from urllib.parse import quote, quote_plus, unquote

from tests.storage.server import Reply, Send

COMMIT = "c0ffee" * 6 + "c0de"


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
        return Reply(302, headers={"Location": location, "X-Repo-Commit": COMMIT, "X-Linked-Etag": f'"{etag}"'})

    def tree(request, folder):
        if not folder.is_dir():
            return Reply(404)
        paths = sorted(folder.rglob("*") if request.query["recursive"] == "true" else folder.iterdir())
        start = int(request.query.get("cursor", 0))
        following = f"{server.url}{request.target.partition('&')[0]}&cursor={start + 3}"
        items = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(server.root)),
                "size": path.stat().st_size,
            }
            for path in paths[start : start + 3]
        ]
        return as_json(items, {"Link": f'<{following}>; rel="next"'} if paths[start + 3 :] else {})

    return rule
