"""OpenAI's Responses API, translated to and from Chat Completions. Pure."""
