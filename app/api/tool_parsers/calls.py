"""The calls that a request allows, which its parser and its grammar both go by."""

from dataclasses import dataclass, field

from loramux.app.api.tool_parsers.formats import Tool
from loramux.app.api.tool_parsers.parameters import ToolParameters


@dataclass(frozen=True)
class Calls:
    """The tools that a turn may call."""

    tools: dict[str, Tool]
    required: bool
    parallel: bool
    narrowed: bool = False  # to fewer tools than the prompt shows
    parameters: dict[str, ToolParameters] = field(default_factory=dict)  # by tool, once the format is known to be XML

    @property
    def enforced(self) -> bool:
        return self.required or self.narrowed or any(tool.strict for tool in self.tools.values())
