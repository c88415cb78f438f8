"""Notes and memories that the model keeps through proxy tools."""
