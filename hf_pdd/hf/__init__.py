"""The adapter between transformers' Trainer and the engine."""
