"""Tools, calls and results as text, for the chat templates that have no place for them."""

import json
from typing import Any

from loramux.app.api.tool_parsers.formats import ARGS, CALL_BEGIN, CALL_END, SEPARATOR, CallFormat

Call = tuple[str, str]  # a tool's name, and the arguments as text


def written_tools(tools: list[dict[str, Any]], format: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = written_calls([("NAME", '{"PARAMETER": VALUE}')], format)
    return f"You can call these tools:\n{listed}\n\nTo call one, write this and wait for its result:\n{example}"


def written_calls(calls: list[Call], format: CallFormat) -> str:
    """As the model would write them. XML and Gemma's templates write their own, so here those have JSON inside."""
    if format.body == "deepseek":
        form = f"function{SEPARATOR}{{}}\n```json\n{{}}\n```" if format.fenced else f"{{}}{SEPARATOR}{{}}"
        each = (CALL_BEGIN + form.format(*call) + CALL_END for call in calls)
        return format.opener + ("\n" * format.fenced).join(each) + format.closer
    if format.body == "args":
        return "".join(format.opener + ARGS.join(call) for call in calls)
    if format.body == "line":
        return format.opener.join("\n".join(call) for call in calls)
    objects = [f'{{"name": {json.dumps(name)}, "{format.arguments_key}": {arguments}}}' for name, arguments in calls]
    if format.body == "array":
        return f"{format.opener}[{', '.join(objects)}]{format.closer}"
    return "\n".join(f"{format.opener}\n{each}\n{format.closer}".strip() for each in objects)


def written_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"
