"""LeRobot folders, whose steps lie in `data/` beside tables of episodes, tasks and statistics."""

import orjson

from streamload.errors import StreamloadError
from streamload.formats.discovery.roots import Files, is_hidden
from streamload.storage.store import Store

_INFO = "meta/info.json"


def keep_steps(files: Files, store: Store, split: str | None) -> tuple[Files, Files]:
    """The files without the rest of any LeRobot folder among them, and the `info.json` for each file of steps."""
    roots = [name.removesuffix(_INFO) for name in files if name.endswith(_INFO) and not is_hidden(name)]
    infos = {root: files[root + _INFO] for root in roots if root[-1:] in ("", "/")}
    for root, entry in list(infos.items()):
        try:
            info = orjson.loads(store.read(entry))
        except orjson.JSONDecodeError:
            info = None
        folder = entry.name[: -len(_INFO)]
        if not isinstance(info, dict) or "codebase_version" not in info:
            del infos[root]
        elif not (version := str(info["codebase_version"])).startswith("v3."):
            raise StreamloadError(
                f"{folder} is a LeRobot {version} data set, and only v3 is read. Convert it with LeRobot's script, "
                f"or read {folder}data for its steps alone"
            )
        elif split is not None and len(info.get("splits") or ()) > 1:
            raise StreamloadError(
                f"{entry.name} splits the data by episodes ({info['splits']}); "
                "filter on episode_index in place of split="
            )
    if not infos:
        return files, {}
    kept, steps = {}, {}
    for name, entry in files.items():
        owner = next((name[:end] for end in range(len(name)) if name[:end] in infos), None)
        if owner is None:
            kept[name] = entry
        elif name.startswith(owner + "data/"):
            kept[name], steps[name] = entry, infos[owner]
    return kept, steps
