"""An assistant's turn as models write it: reasoning, then text or tool calls."""
