"""Sources, shards, decoding, batching, packing and the bundled sample."""
