"""The `guided` profile, which leads the model through long documents."""
