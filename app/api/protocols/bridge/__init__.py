"""What Responses and Anthropic's Messages share. Each is rewritten as a chat, and its reply is a list of blocks."""
