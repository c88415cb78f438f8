"""Samples rollouts of a language model, and trains an adapter on them."""
