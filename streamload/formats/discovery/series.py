"""Refuses shards that are numbered as `00002-of-00003` while others of their series are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from streamload.errors import NotFoundError

_NUMBERED = re.compile(r"(.*/|)([^/]*?)(?<!\d)(\d{1,7})([-_.]?of[-_.]?(\d{1,7}))(?!\d)([^/]*)", re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")
_WORD_BRACES = re.compile(r"\{[^{}\d]*\}")


def refuse_gaps(names: Iterable[str], patterns: Mapping[str, str]) -> None:
    """Raises if a shard is missing that would have been read.

    `names` are all that were found. `patterns` has those that are to be read, each with the glob that picked it.
    """
    series: defaultdict[tuple[str, int], list[re.Match[str]]] = defaultdict(list)
    for name in names:
        if "of" in name.lower() and (match := _NUMBERED.fullmatch(name)) and int(match[3]) <= int(match[5]):
            series[match[2], int(match[5])].append(match)
    for (_, count), members in series.items():
        if len(members) == 1 and _YEAR.fullmatch(members[0][5]) and len(members[0][3]) < 4:
            continue  # `top-100-of-2019`
        # One series may be spread over folders. Where numbers repeat, each folder has its own.
        spread = len({int(match[3]) for match in members}) == len(members)
        folders = defaultdict(list)
        for match in members:
            folders["" if spread else match[1]].append(match)
        for own in folders.values():
            numbers = {int(match[3]) for match in own}
            read = next((match for match in own if match[0] in patterns), None)
            if read and (missing := _missing(read, numbers, count, patterns[read[0]])):
                raise NotFoundError(
                    f"{read[0]} is one of {count} shards, but only {len(numbers)} were found: {missing} is missing. "
                    "Fetch the rest. To read a part on purpose, give a list of its files, or a glob or a brace "
                    "pattern that matches no others"
                )


def _missing(member: re.Match[str], numbers: set[int], count: int, pattern: str) -> str | None:
    """A name that the pattern would match and that is missing, whether the series counts from 0 or from 1."""
    pattern = _WORD_BRACES.sub("*", pattern).rpartition("/")[2]
    found = None
    for first in [0] if 0 in numbers else [1] if count in numbers else [1, 0]:
        absent = (number for number in range(first, first + count) if number not in numbers)
        names = (f"{member[2]}{number:0{len(member[3])}}{member[4]}" for number in absent)
        if not (found := next((name for name in names if fnmatchcase(name + member[6], pattern)), None)):
            break
    return found
