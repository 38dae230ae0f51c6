"""The kinds of transform that a data set can have, and what other modules need to know about one."""

from typing import TypeAlias, TypeGuard

from streamload.transforms.decode import Decode
from streamload.transforms.inline import Inline
from streamload.transforms.map import Map
from streamload.transforms.weigh import Weigh
from streamload.transforms.windows import Windows

Transform: TypeAlias = Map | Windows | Weigh | Inline | Decode


def is_random(transform: Transform) -> bool:
    return isinstance(transform, Map | Decode) and transform.random


def is_early_map(transform: Transform) -> TypeGuard[Map]:
    """Whether it is a map, and no filter, that runs before the sampler."""
    return isinstance(transform, Map) and not transform.filters and not transform.late
