"""One model across several ranks. To the decoder, a rank's shard is a narrower model."""
