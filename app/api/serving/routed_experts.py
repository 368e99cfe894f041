"""A request for the experts that its tokens were routed to."""

from loramux.app.api.serving.choice import RoutedRows
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import invalid, not_supported
from loramux.app.common.messages import RoutedShape


def resolve_routed(request: GenerationRequest, prompt_tokens: int, shape: RoutedShape | None) -> RoutedRows | None:
    """Takes the memory for the prompt's rows, of which each choice has its own."""
    options = request.options
    if not options.routed_experts:
        return None
    if shape is None:
        raise not_supported("This server keeps no routed experts. Start it with --enable-return-routed-experts.")
    start = prompt_tokens - 1 if options.routed_experts_prompt_start == -1 else options.routed_experts_prompt_start or 0
    if start > prompt_tokens:
        raise invalid(
            f"The routed experts are to start at {start}, and the prompt has {prompt_tokens} tokens. Lower it."
        )
    current_context.get().hold_reply((prompt_tokens - start) * request.sequences * shape.row_bytes)
    return RoutedRows(start, shape)
