"""Feeds a parser of turns, and adds up what it gives."""

from loramux.app.api.tool_parsers.formats import Tool

TOOLS = {"f": Tool("f", parameters={"properties": {"s": {"type": "string"}, "v": {}}})}


def parse_with(parser, pieces):
    reasoning, content, calls = "", "", []
    for n, piece in enumerate(pieces):
        parts = parser.push(piece, last=n == len(pieces) - 1)
        reasoning, content = reasoning + "".join(parts.reasoning), content + "".join(parts.content)
        for call in parts.calls:
            if call.name is not None:
                calls.append([call.name, ""])
            calls[call.index][1] += "".join(call.arguments)
    return reasoning, content, calls
