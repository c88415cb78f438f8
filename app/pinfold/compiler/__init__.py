"""Shrinking, folding, recall and rendering. Pure: values in, values out."""
