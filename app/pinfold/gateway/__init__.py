"""The turn loop: the one place where the lower parts meet."""
