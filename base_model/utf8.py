"""Decoding of the text that users save or send."""


def decode_utf8(data: bytes | bytearray) -> str:
    """`data` as text, less the byte-order mark that Windows programs write. Raises UnicodeDecodeError."""
    return data.decode("utf-8-sig")
