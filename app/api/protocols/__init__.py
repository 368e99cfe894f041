"""Each protocol's routes, and its translation to the internal request and back.

To add a protocol, give it a folder as `tgi/` has, and list its router in `routes.py`. It needs:

- bodies, and a `translate` from them to `GenerationRequest`s, which its routes hand to `Service.generate`;
- a `target` on each body that names adapters (`shared/target.py`), by which a fleet routes it;
- a `ReplyWriter`, which its routes hand to `reply`. In a chat, `Prompt.turn` gives it the parser of tool calls;
- an `error_body`, which its router names with `errors_as`.
"""
