"""The tools that the gateway runs for the model."""
