"""What several protocols have in common: fields, chat messages, response formats and the spelling of tokens."""
