"""OpenAI's protocol, with the fields that vLLM and SGLang add to it."""
