"""The functions of cluster.py's workers. Ray Data's must not have to import torch for them."""

from functools import cache

import numpy as np
import pyarrow as pa


@cache
def tokenizer(path):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(path).compile()


def tokenize(path, columns):
    return {"tokens": [np.from_dlpack(each.ids_dlpack) for each in tokenizer(path).encode_batch(columns["text"])]}


def tokenize_table(path, table):
    """Arrow in and out, the fastest form that Ray Data takes."""
    tokens = tokenize(path, {"text": table["text"].to_pylist()})["tokens"]
    offsets = np.cumsum([0, *map(len, tokens)], dtype=np.int32)
    return pa.table({"tokens": pa.ListArray.from_arrays(offsets, np.concatenate(tokens))})
