"""OpenAI's Chat Completions API, which is also the form in which every conversation is stored."""
