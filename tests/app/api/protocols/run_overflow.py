"""python run_overflow.py CLIENT URL KEY: the exceptions that LiteLLM or LangChain raises for a context overflow."""

import json
import sys

CLIENT, URL, KEY = sys.argv[1:]
OVERFLOWS = [("x" * 600, None), ("x" * 100_000, None), ("x" * 400, 200)]  # a prompt, and the tokens asked for


def litellm_calls(text, tokens):
    import litellm

    litellm.suppress_debug_info = True
    for provider in "openai", "hosted_vllm":
        place = {"model": f"{provider}/a", "api_base": f"{URL}/v1", "api_key": KEY}
        chat = place | {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
        yield lambda chat=chat: litellm.completion(**chat)
        yield lambda chat=chat: list(litellm.completion(**chat, stream=True))
        yield lambda place=place: litellm.text_completion(**place, prompt=text, max_tokens=tokens)
        yield lambda place=place: litellm.embedding(**place, input=[text * 2])


def langchain_calls(text, tokens):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="a", base_url=f"{URL}/v1", api_key=KEY, max_tokens=tokens)
    yield lambda: chat.invoke(text)
    yield lambda: list(chat.stream(text))


def raised(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__]
    return []


calls = {"litellm": litellm_calls, "langchain": langchain_calls}[CLIENT]
print(json.dumps([raised(call) for overflow in OVERFLOWS for call in calls(*overflow)]))
