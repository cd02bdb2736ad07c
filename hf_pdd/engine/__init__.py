"""The training engine: sampler, screen, batches, weights and merged steps. It knows nothing of Trainer."""
