"""Plain agent loops on the real `openai` and `anthropic` clients. They do not import Aether."""

import json
from functools import cache

lazy import anthropic
lazy import openai


class _Agent:
    """`execute_tool(name, arguments)` returns a tool's result."""

    def __init__(self, url, execute_tool, stream=False, system="Be brief.", tools=("refund", "verify")):
        self.client = self.create_client(url)
        self.execute_tool, self.stream, self.system = execute_tool, stream, system
        self.tools = [self.define_tool(name) for name in tools]
        self.messages = []

    def add_user_message(self, text):
        self.messages.append({"role": "user", "content": text})

    def respond(self, text="Refund me."):
        """Take turns until the model requests no tool."""
        self.add_user_message(text)
        while self.take_turn():
            pass


class ChatAgent(_Agent):
    @staticmethod
    @cache
    def create_client(url):
        return openai.OpenAI(base_url=url, api_key="none")

    def define_tool(self, name):
        return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}

    def take_turn(self):
        """Call the model and execute its tool calls. Returns their number."""
        messages = [{"role": "system", "content": self.system}, *self.messages]
        response = self.client.chat.completions.create(
            model="gpt-4.1", messages=messages, tools=self.tools, stream=self.stream
        )
        message = self._join_chunks(response) if self.stream else response.choices[0].message.to_dict()
        self.messages.append(message)
        calls = message.get("tool_calls") or []
        for call in calls:
            result = self.execute_tool(call["function"]["name"], json.loads(call["function"]["arguments"]))
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return len(calls)

    def _join_chunks(self, chunks):
        text, calls = "", []
        for chunk in chunks:
            delta = chunk.choices[0].delta  # This would fail on a usage chunk, which has no choices.
            text += delta.content or ""
            for call in delta.tool_calls or ():
                if call.id:
                    calls.append({"id": call.id, "type": "function", "function": call.function.to_dict()})
                else:
                    calls[call.index]["function"]["arguments"] += call.function.arguments
        return {"role": "assistant", "content": text or None} | ({"tool_calls": calls} if calls else {})


class ResponsesAgent(ChatAgent):
    def define_tool(self, name):
        return {"type": "function", "name": name, "parameters": {"type": "object"}}

    def take_turn(self):
        response = self.client.responses.create(
            model="gpt-4.1",
            instructions=self.system,
            input=self.messages,
            tools=self.tools,
            stream=self.stream,
        )
        # A generator, so that a streamed call is executed as soon as it has been received.
        items = (
            (event.item for event in response if event.type == "response.output_item.done")
            if self.stream
            else response.output
        )
        call_count = 0
        for item in items:
            self.messages.append(item)
            if item.type == "function_call":
                call_count += 1
                result = self.execute_tool(item.name, json.loads(item.arguments))
                self.messages.append(
                    {"type": "function_call_output", "call_id": item.call_id, "output": result}
                )
        return call_count


class MessagesAgent(_Agent):
    @staticmethod
    @cache
    def create_client(url):
        return anthropic.Anthropic(base_url=url, api_key="none")

    def define_tool(self, name):
        return {"name": name, "input_schema": {"type": "object"}}

    def take_turn(self):
        request = {"system": self.system, "messages": self.messages, "tools": self.tools, "max_tokens": 1000}
        if self.stream:
            with self.client.messages.stream(model="claude-sonnet-4-6", **request) as stream:
                message = stream.get_final_message()
        else:
            message = self.client.messages.create(model="claude-sonnet-4-6", **request)
        self.messages.append({"role": "assistant", "content": message.content})
        results = [
            {"type": "tool_result", "tool_use_id": block.id}
            | {"content": self.execute_tool(block.name, block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        if results:
            self.messages.append({"role": "user", "content": results})
        return len(results)


AGENT_CLASSES = {"chat": ChatAgent, "responses": ResponsesAgent, "messages": MessagesAgent}


def play_conversation(agent_class, url, messages, stream, on_tool=lambda name: None):
    """Send the user's side of `messages`, and return each tool's recorded result when it is called."""
    results = iter([message["content"] for message in messages if message["role"] == "tool"])

    def execute_tool(name, arguments):
        on_tool(name)
        return next(results, "")

    names = {call["function"]["name"] for message in messages for call in message.get("tool_calls") or ()}
    agent = agent_class(url, execute_tool, stream, messages[0]["content"], sorted(names))
    for message in messages:
        if message["role"] == "user":
            agent.add_user_message(message["content"])
        elif message["role"] == "assistant":
            agent.take_turn()
