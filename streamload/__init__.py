"""A fast, resumable streaming data loader for PyTorch."""

from streamload.collate.cat import Cat
from streamload.collate.collate import Collate
from streamload.collate.pad import Concat, Pad
from streamload.collate.rules import List, Stack
from streamload.dataset.dataset import Dataset
from streamload.dataset.files import files
from streamload.dataset.mix import mix
from streamload.dataset.read import read
from streamload.dataset.wrap import wrap
from streamload.dataset.zip import zip
from streamload.distributed.ranks import Ranks
from streamload.dropin.dataloader import DataLoader
from streamload.errors import (
    FieldError,
    LoaderTimeoutError,
    NotFoundError,
    RankError,
    ShardError,
    StateError,
    StorageError,
    StreamloadError,
    WorkerError,
)
from streamload.formats.reader import Limits
from streamload.loader import Loader
from streamload.looking.show import show
from streamload.media.audio import Audio
from streamload.media.duration import duration
from streamload.media.image import Image
from streamload.media.video import Video
from streamload.samplers.balanced import BalancedSampler
from streamload.samplers.batch import BatchSampler
from streamload.samplers.bucket import BucketSampler
from streamload.samplers.group import GroupSampler
from streamload.samplers.pack import PackSampler
from streamload.samplers.plan import Packing, Plan
from streamload.samplers.sampler import Needs, Pool, Sampler
from streamload.samplers.sequence import SequenceSampler
from streamload.stats import Stats
from streamload.storage.cache import Cache
from streamload.writing.writer import Writer

__version__ = "0.2.0.dev0"

__all__ = [
    "Audio",
    "BalancedSampler",
    "BatchSampler",
    "BucketSampler",
    "Cache",
    "Cat",
    "Collate",
    "Concat",
    "DataLoader",
    "Dataset",
    "FieldError",
    "GroupSampler",
    "Image",
    "Limits",
    "List",
    "Loader",
    "LoaderTimeoutError",
    "Needs",
    "NotFoundError",
    "PackSampler",
    "Packing",
    "Pad",
    "Plan",
    "Pool",
    "RankError",
    "Ranks",
    "Sampler",
    "SequenceSampler",
    "ShardError",
    "Stack",
    "StateError",
    "Stats",
    "StorageError",
    "StreamloadError",
    "Video",
    "WorkerError",
    "Writer",
    "duration",
    "files",
    "mix",
    "read",
    "show",
    "wrap",
    "zip",
]
