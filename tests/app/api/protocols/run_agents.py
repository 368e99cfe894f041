"""python run_agents.py CLIENT URL KEY MODEL FUNCTION: tool loops by the Agents SDK or LiteLLM, whole and streamed.

For each turn of each loop, it prints the text, the calls, and the tokens in and out.
"""

import asyncio
import json
import sys

CLIENT, URL, KEY, MODEL = sys.argv[1:5]
FUNCTION = json.loads(sys.argv[5])


def weather(arguments):
    return f"Wet {json.loads(arguments)['city']}"


def turn_of(response):
    text = "".join(item.content[0].text for item in response.output if item.type == "message")
    calls = [json.loads(item.arguments) for item in response.output if item.type == "function_call"]
    return [text, calls, response.usage.input_tokens, response.usage.output_tokens]


async def agents_loop(stream):
    import agents
    import openai

    async def call(context, arguments):
        return weather(arguments)

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY), use_for_tracing=False)
    tool = agents.FunctionTool(*(FUNCTION[key] for key in ("name", "description", "parameters")), call, False)
    settings = agents.ModelSettings(temperature=0)
    agent = agents.Agent("forecaster", instructions="Be brief.", model=MODEL, tools=[tool], model_settings=settings)
    if stream:
        result = agents.Runner.run_streamed(agent, "Rain?")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Rain?")
    turns = [turn_of(response) for response in result.raw_responses]
    assert result.final_output == turns[-1][0]
    return turns


def litellm_loop(stream, provider, base, **options):
    """LiteLLM's chat, which it translates to the provider's protocol."""
    import litellm

    litellm.suppress_debug_info, litellm.telemetry = True, False
    messages, turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}], []
    options |= {"tools": [{"type": "function", "function": FUNCTION}], "temperature": 0, "max_tokens": 50}
    options |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    for _ in range(2):
        reply = litellm.completion(f"{provider}/{MODEL}", messages, api_base=base, api_key=KEY, **options)
        reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
        message, usage = reply.choices[0].message, reply.usage
        calls = {call.id: call.function.arguments for call in message.tool_calls or []}
        turns.append(
            [message.content, [*map(json.loads, calls.values())], usage.prompt_tokens, usage.completion_tokens]
        )
        messages += [message, *({"role": "tool", "tool_call_id": id, "content": weather(calls[id])} for id in calls)]
    return turns


loops = {}
for stream in False, True:
    if CLIENT == "agents":
        loops[f"responses {stream}"] = asyncio.run(agents_loop(stream))
    else:
        thinking = {"thinking": {"type": "adaptive"}, "allowed_openai_params": ["thinking"]}
        loops[f"messages {stream}"] = litellm_loop(stream, "anthropic", URL, **thinking)
        loops[f"responses {stream}"] = litellm_loop(stream, "openai/responses", f"{URL}/v1")
print(json.dumps(loops))
