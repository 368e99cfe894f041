"""Chooses the parser and the grammar of a chat's reply. Both depend on the template of the version that runs."""

from dataclasses import dataclass, replace

from loramux.app.api.tool_parsers import formats
from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import CallFormat, ReasoningMarks, Thinking
from loramux.app.api.tool_parsers.gemma_grammar import GemmaGrammar
from loramux.app.api.tool_parsers.gemma_parser import GemmaParser
from loramux.app.api.tool_parsers.grammar import Constraint, TurnGrammar
from loramux.app.api.tool_parsers.harmony import EFFORTS, HarmonyGrammar, HarmonyParser, analysis_marks, open_header
from loramux.app.api.tool_parsers.parameters import parameters_of
from loramux.app.api.tool_parsers.parser import TurnParser
from loramux.app.api.tool_parsers.xml_grammar import XMLGrammar
from loramux.app.api.tool_parsers.xml_parser import XMLParser
from loramux.app.common.errors import not_supported
from loramux.app.common.settings import Settings
from loramux.app.tokenizer import harmony
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer

# By a format's `body`, for those whose arguments are not JSON.
PARSERS: dict[str, type[TurnParser]] = {"xml": XMLParser, "gemma": GemmaParser}
GRAMMARS: dict[str, type[TurnGrammar]] = {"xml": XMLGrammar, "gemma": GemmaGrammar}


@dataclass(frozen=True)
class TurnSpec:
    """What a request asks of the assistant's turn."""

    calls: Calls | None = None  # None: it may call no tool
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # tokens


@dataclass
class Turn:
    """How one model writes the turn that was asked for."""

    calls: Calls | None
    thinking: Thinking | None = None
    format: CallFormat | None = None
    header: str | None = None  # in harmony, what the prompt has of the reply's first
    grammar: str | None = None  # in Lark. None if the turn is free, or is only the answer
    thinking_budget: int | None = None

    @property
    def reasons(self) -> bool:
        return self.thinking is not None or self.header is not None

    @property
    def reasoning_marks(self) -> ReasoningMarks | None:
        if self.header is not None:
            return analysis_marks(self.header)
        if not (thinking := self.thinking):
            return None
        openers = tuple(space + thinking.opener for space in ("", " ", "\n", "\n\n"))
        return ReasoningMarks(openers, thinking.closer, thinking.opened)

    @property
    def marks(self) -> tuple[str, ...]:
        """The parser needs these in the text, even where they are special tokens."""
        if self.header is not None:
            return harmony.MARKS
        return formats.THINKING_MARKS + (formats.call_marks(self.format) if self.format else ())

    def parser(self, separate_reasoning: bool) -> TurnParser | None:
        """A new one, for one choice. None if the whole turn is content."""
        calls = self.calls or Calls({}, required=False, parallel=True)
        if self.header is not None:
            return HarmonyParser(self.header, calls.tools, separate_reasoning)
        thinking = self.thinking if separate_reasoning else None
        parser = PARSERS.get(self.format.body if self.format else "", TurnParser)
        return parser(thinking, self.format, calls) if thinking or calls.tools else None


def resolve_turn(
    spec: TurnSpec, answer: Constraint, chat: Chat, prompt_ids: list[int], tokenizer: ModelTokenizer, settings: Settings
) -> Turn:
    calls, effort, template = spec.calls, spec.reasoning_effort, formats.template_of(tokenizer, chat)
    constrained = bool(answer or (calls and calls.enforced))
    if harmony.is_harmony(template):
        if effort not in (None, *EFFORTS):
            raise not_supported(f"This model always reasons. Set `reasoning_effort` to one of {', '.join(EFFORTS)}.")
        header = open_header(tokenizer, prompt_ids)
        grammar = HarmonyGrammar(tokenizer, settings).turn(header, answer, calls) if constrained else None
        return Turn(calls, header=header, grammar=grammar, thinking_budget=spec.thinking_budget)
    thinking = formats.thinking(template, tokenizer, prompt_ids)
    if effort not in (None, "none") and not thinking and "reasoning_effort" not in template:
        raise not_supported("This model's chat template has no reasoning for `reasoning_effort` to set. Remove it.")
    format = _call_format(template, calls, constrained) if calls else None
    if calls and format and format.tags:
        calls = replace(calls, parameters=parameters_of(calls.tools.values()))
    builder = GRAMMARS.get(format.body if format else "", TurnGrammar)(tokenizer, settings)
    grammar = builder.build(thinking, answer, calls, format) if constrained and (thinking or calls) else None
    has_no_switch = effort == "none" and thinking and thinking.opened
    return Turn(calls, thinking, format, grammar=grammar, thinking_budget=0 if has_no_switch else spec.thinking_budget)


def _call_format(template: str, calls: Calls, constrained: bool) -> CallFormat:
    format = formats.call_format(template) or (formats.PLAIN if calls.required else None)
    if not format:
        raise not_supported(
            "This model's chat template does not write tool calls in a format that the server reads, so "
            "`tool_choice` cannot be 'auto'. Send 'required' or a function's name, or use a template that does "
            "(--chat-template, or the adapter's own)."
        )
    # The grammar would not hold a call that has no marks.
    return replace(format, unmarked=False) if constrained and format.opener else format
