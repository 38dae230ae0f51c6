"""MosaicML Streaming's MDS shards."""
