"""Text from a trained model: its cache, the sampler, and searches."""
