"""The sample run that `pinfold demo` and `pinfold canary` play."""
