"""The upstream client, token counts and the compressor."""
