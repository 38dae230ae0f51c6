"""The fragments of a `pyarrow.dataset.Dataset` as shards. The library that made the data set reads them."""
