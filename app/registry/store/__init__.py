"""The durable store of adapters' versions, in a folder or a bucket."""
