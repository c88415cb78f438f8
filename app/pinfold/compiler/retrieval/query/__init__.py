"""Reads text and requests: their terms, dates, exact keys and intent."""
