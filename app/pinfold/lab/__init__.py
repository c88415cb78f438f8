"""The demo, evaluation, tasks, rollouts and training."""
