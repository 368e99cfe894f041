"""OpenAI's Responses API, without the conversations that OpenAI stores."""
