"""Wire formats: chat, responses, server-sent events and errors. Pure."""
