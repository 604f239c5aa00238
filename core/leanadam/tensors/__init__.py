"""Tools for any tensor: blocks and tiles, shards, ranges of elements, bit patterns and random bits."""
