"""Pin sources, rule detection, the verifier and guards. Pure."""
