"""A turn in harmony: messages, each with a header that names its channel and perhaps a tool.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>
    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>

The recipient may also stand before the channel. A call ends the turn, so a turn has at most one.
"""

import re

from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import CallFormat, ReasoningMarks, Thinking, Tool
from loramux.app.api.tool_parsers.grammar import TEXT, Constraint, TurnGrammar, quoted
from loramux.app.api.tool_parsers.parser import TurnParser
from loramux.app.api.tool_parsers.scanner import SPACE, Sink, Waits
from loramux.app.common.errors import not_supported
from loramux.app.tokenizer.harmony import CHANNEL, CONSTRAIN, END, ENDINGS, MESSAGE, START
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

EFFORTS = ("low", "medium", "high")
ROLE, FUNCTIONS = "assistant", "functions."
RECIPIENT = re.compile(r"\bto=([\w.:/-]+)")
ANALYSIS = f"{CHANNEL}analysis"
LONGEST_HEADER = 64  # tokens


def open_header(tokenizer: ModelTokenizer, prompt_ids: list[int]) -> str:
    """What the prompt has of the header of the message that the model goes on with. Empty if that message has ended."""
    start, *ends = map(tokenizer.backend.token_to_id, (START, END, *ENDINGS))
    at = next((n for n in reversed(range(len(prompt_ids))) if prompt_ids[n] == start or prompt_ids[n] in ends), None)
    if at is None or prompt_ids[at] != start:
        return ""
    return "".join(tokenizer.backend.decode(prompt_ids[at : at + LONGEST_HEADER], False).partition(MESSAGE)[:2])


def analysis_marks(header: str) -> ReasoningMarks:
    """`header` is `open_header`'s."""
    whole = START + ROLE + ANALYSIS + MESSAGE
    return ReasoningMarks((whole, whole.removeprefix(header) or whole), END, header == whole)


class HarmonyParser(TurnParser):
    def __init__(self, header: str, tools: dict[str, Tool], separate: bool = True) -> None:
        """Unless `separate`, reasoning stays in the content, between its marks."""
        super().__init__(None, None, Calls(tools, required=False, parallel=True))
        self._separate = separate
        self._spoken: set[bool] = set()  # whether reasoning, and whether content
        self._scan.feed(header, False)

    def _turn(self, thinking: Thinking | None, format: CallFormat | None) -> Waits[None]:
        scan = self._scan
        while (yield from scan.peek()):
            if (yield from scan.skip(START)):
                yield from scan.skip(ROLE)
            header = [(yield from scan.span(SPACE))]
            if not (yield from self._is_next(CHANNEL, "to=", MESSAGE)):  # an adapter may have learnt to write none
                self._say(header[0])
                yield from self._body(self._say)
            elif (yield from scan.until(MESSAGE, header.append)):
                yield from scan.skip(MESSAGE)
                yield from self._message("".join(header))

    def _message(self, header: str) -> Waits[None]:
        recipient = found[1] if (found := RECIPIENT.search(header)) else ""
        name, reasons = recipient.removeprefix(FUNCTIONS), ANALYSIS in header
        if self._allowed.tools and name and (name != recipient or name in self._allowed.tools):
            yield from self._call(name)
        elif reasons and not self._separate:
            self._say(ANALYSIS + MESSAGE)
            yield from self._body(self._say)
            self._say(END)
        else:
            sink = self._reason if reasons else self._say
            sink("\n" * (reasons in self._spoken))
            self._spoken.add(reasons)
            yield from self._body(sink)

    def _call(self, name: str) -> Waits[None]:
        self._begin(name)
        self.cut_short = False
        yield from self._scan.span(SPACE)
        first = yield from self._scan.peek()
        if first == "{":
            self.cut_short = not (yield from self._scan.json_value(self._argue))
        elif first in ("", "<"):
            self._argue("{}")
        yield from self._body(self._argue if first not in ("{", "", "<") else lambda _: None)

    def _body(self, sink: Sink) -> Waits[None]:
        """An end mark that no header follows was spelt out in the text."""
        while (yield from self._scan.until(END, sink)):
            yield from self._scan.skip(END)
            if not (yield from self._scan.peek()) or (yield from self._is_next(START, CHANNEL)):
                return
            sink(END)

    def _is_next(self, *literals: str) -> Waits[bool]:
        for literal in literals:
            if (yield from self._scan.starts(literal)):
                return True
        return False

    def _reason(self, text: str) -> None:
        self._parts.reasoning.append(text)


class HarmonyGrammar(TurnGrammar):
    def turn(self, header: str, answer: Constraint, calls: Calls | None) -> str:
        """At most one message of reasoning, and then the answer or a call. `header` is `open_header`'s."""
        start, channel, constrain, message, end = map(self._mark, (START, CHANNEL, CONSTRAIN, MESSAGE, END))
        role, json = f"{start} {quoted(ROLE)}", f'(" " {constrain}? "json")?'
        aside, text = f"{TEXT} {end} {role}", self._answer(answer) if answer else TEXT
        required = calls is not None and calls.required
        typed = f'(" " {constrain} "json")?' if answer.json_schema is not None else ""
        endings = [] if required else [f'{channel} "final" {typed} {message} {text}']
        for tool in calls.tools.values() if calls else ():
            to = f" to={FUNCTIONS}{tool.name}"
            head = f'({channel} {quoted("commentary" + to)} | {quoted(to)} {channel} "commentary")'
            endings.append(f"{head} {json} {message} {self._arguments(tool)}")
        preamble = "" if required or answer else f'({channel} "commentary" {message} {aside})?'
        ending = f"{preamble} {self._rule(' | '.join(endings))}"
        if header in ("", START + ROLE):
            body = f'{"" if header else role} ({channel} "analysis" {message} {aside})? {ending}'
        elif not header.endswith(MESSAGE):
            raise not_supported(
                "This chat template ends the prompt within a message's header, where the reply cannot be constrained. "
                f"Let it end with {START}{ROLE} or {MESSAGE}."
            )
        else:
            body = f"{aside} {ending}" if required or ANALYSIS in header else text
        return self._whole(body)
