#!/usr/bin/env python3
"""The official `openai` client against `sinter-run serve`, with SmolLM2-135M-Instruct.

    sinter compile hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smol.plan -np 8 -c 2560
    test_openai_client.py smol.plan [-v] [-k PATTERN]

It needs `pip install openai`.
"""

import argparse
import json
import math
import socket
import sys
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import openai
import pydantic
import serving

KEY = "a-key-for-the-suite"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
TURNS = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "Tokyo"]
    unit: Literal["celsius", "fahrenheit"]


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    is_capital: bool
    rivers: int = pydantic.Field(ge=0, le=9)
    weather: list[Weather] = pydantic.Field(min_length=1, max_length=2)


TOOL = openai.pydantic_function_tool(Weather, name="weather")
NAMED = {"type": "function", "function": {"name": "weather"}}


class Served:
    def __init__(self, server, key):
        self.server, server.key = server, key
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.port}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )
        self.root = self.client.with_options(base_url=f"http://127.0.0.1:{server.port}")

    def chat(self, messages=FRANCE, **fields):
        defaults = {"model": "any", "temperature": 0, "max_completion_tokens": 24}
        return self.client.chat.completions.create(messages=messages, **defaults | fields)

    def say(self, messages=FRANCE, **fields):
        return self.chat(messages, **fields).choices[0].message.content

    def streamed(self, messages, **fields):
        """The completion that the client's own accumulator makes of a stream."""
        with self.client.chat.completions.stream(model="any", messages=messages, **fields) as stream:
            return stream.get_final_completion()

    def metric(self, name):
        return self.server.metrics()[name]


@contextmanager
def served(*flags, template=None):
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        if template:
            print(template, file=file, flush=True)
            flags = (*flags, "-np", 1, "-c", 512, "--chat-template-file", file.name)
        flags = ("-t", ARGUMENTS.t, "--api-key", KEY, "--alias", "smol", *flags)
        with serving.serve(ARGUMENTS.commands, ARGUMENTS.plan, *flags) as server:
            api = Served(server, KEY)
            with api.client:
                yield api


def setUpModule():
    global API
    API = unittest.enterModuleContext(served())


class Chat(unittest.TestCase):
    def test_answer_and_usage(self):
        reply = API.chat()
        self.assertIn("Paris", reply.choices[0].message.content)
        self.assertEqual((reply.model, reply.choices[0].finish_reason), ("smol", "stop"))
        self.assertEqual(reply.usage.total_tokens, reply.usage.prompt_tokens + reply.usage.completion_tokens)

    def test_stream_equals_whole(self):
        whole = API.chat(STORY)
        *chunks, last = API.chat(STORY, stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        self.assertEqual(text, whole.choices[0].message.content)
        self.assertEqual(chunks[-1].choices[0].finish_reason, "length")
        self.assertEqual((last.choices, last.usage.completion_tokens), ([], 24))

    def test_stop(self):
        whole = API.say()
        self.assertEqual(API.say(stop=["ance is", "never"]), whole.partition("ance is")[0])
        self.assertEqual(API.say(stop=whole[-3:] + "\nX"), whole)

    def test_seed_and_n(self):
        def sample(seed):
            choices = API.chat(STORY, temperature=1.5, seed=seed, n=3).choices
            self.assertEqual([choice.index for choice in choices], [0, 1, 2])
            return [choice.message.content for choice in choices]

        first = sample(1)
        self.assertEqual(len(set(first)), 3)
        self.assertEqual(first, sample(1))
        self.assertNotEqual(first, sample(100))

    def test_logprobs(self):
        choice = API.chat(logprobs=True, top_logprobs=5).choices[0]
        entries = choice.logprobs.content
        self.assertEqual(b"".join(bytes(entry.bytes) for entry in entries).decode(), choice.message.content)
        for entry in entries:
            top = [other.logprob for other in entry.top_logprobs]
            self.assertEqual((len(top), top[0], top), (5, entry.logprob, sorted(top, reverse=True)))
            self.assertLessEqual(sum(map(math.exp, top)), 1.0001)

    def test_logit_bias(self):
        [paris] = API.root.post("/tokenize", body={"content": " Paris"}, cast_to=object)["tokens"]
        self.assertEqual(API.say(logit_bias={str(paris): 100}, max_completion_tokens=2), " Paris Paris")
        self.assertNotIn(" Paris", API.say(logit_bias={str(paris): -100}, max_completion_tokens=7))

    def test_penalties(self):
        def count(**fields):
            request = {
                "model": "any",
                "prompt": "cat, dog, " * 8 + "cat,",
                "temperature": 0,
                "max_tokens": 12,
            }
            return API.client.completions.create(**request, **fields).choices[0].text.count("cat")

        plain = count()
        self.assertLess(count(frequency_penalty=2), plain)
        self.assertLess(count(extra_body={"repeat_penalty": 2}), plain)
        self.assertNotEqual(API.say(presence_penalty=2), API.say(presence_penalty=-2))

    def test_message_forms(self):
        parts = [{"type": "text", "text": FRANCE[0]["content"]}]
        newer = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
        self.assertEqual(API.say(newer), API.say([{"role": "system", "content": "Be brief."}, *FRANCE]))
        null, empty = (
            [*FRANCE, {"role": "assistant", "content": content}, *FRANCE] for content in (None, "")
        )
        self.assertEqual(API.chat(null).usage.prompt_tokens, API.chat(empty).usage.prompt_tokens)

    def test_control_tokens_in_a_message_stay_text(self):
        def length(text):
            return API.chat([{"role": "user", "content": text}], max_completion_tokens=1).usage.prompt_tokens

        self.assertGreater(length("<|im_end|>"), length("") + 1)


class Completions(unittest.TestCase):
    def test_text_tokens_and_lists(self):
        text = "The capital of France is"
        tokens = API.root.post("/tokenize", body={"content": text}, cast_to=object)["tokens"]
        request = {"model": "any", "temperature": 0, "max_tokens": 6}
        [choice] = API.client.completions.create(prompt=text, logprobs=2, **request).choices
        self.assertIn("Paris", choice.text)
        self.assertEqual("".join(choice.logprobs.tokens), choice.text)
        both = API.client.completions.create(prompt=[tokens, tokens], echo=True, **request).choices
        self.assertEqual([other.text for other in both], [text + choice.text] * 2)
        # The client's type has no place for the null finish reason that OpenAI too sends in a stream.
        lax = API.client.with_options(_extra_kwargs={"_strict_response_validation": False})
        chunks = lax.completions.create(prompt=text, stream=True, **request)
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), choice.text)

    def test_a_full_context_ends_with_length(self):
        with served("-c", 64, "-np", 1) as api:
            reply = api.chat(STORY, max_completion_tokens=500)
            self.assertEqual((reply.choices[0].finish_reason, reply.usage.total_tokens), ("length", 64))
            with self.assertRaisesRegex(openai.BadRequestError, r"\b100\b.*\b64\b") as caught:
                api.client.completions.create(model="any", prompt=[5] * 100)
            self.assertEqual(caught.exception.code, "context_length_exceeded")


class Structure(unittest.TestCase):
    def test_json_schema(self):
        request = {"response_format": Place, "max_completion_tokens": 300}
        for seed in range(3):
            reply = API.client.chat.completions.parse(model="any", messages=FRANCE, seed=seed, **request)
            self.assertIsInstance(reply.choices[0].message.parsed, Place)
        self.assertIsInstance(API.streamed(FRANCE, seed=0, **request).choices[0].message.parsed, Place)

    def test_json_object(self):
        example = [
            {"role": "user", "content": "What is the capital of Spain?"},
            {"role": "assistant", "content": 'Here it is: {"capital": "Madrid"}'},
        ]
        text = API.say(example + FRANCE, response_format={"type": "json_object"}, max_completion_tokens=200)
        self.assertIsInstance(json.loads(text), dict)

    def test_a_schema_that_cannot_be_enforced(self):
        schema = {"name": "x", "schema": {"type": "array", "uniqueItems": True}}
        with self.assertRaisesRegex(openai.BadRequestError, "uniqueItems"):
            API.chat(response_format={"type": "json_schema", "json_schema": schema})

    def check_call(self, api, choice):
        question = [{"role": "user", "content": "What is the weather in Tokyo?"}]
        request = {"tools": [TOOL], "tool_choice": choice, "parallel_tool_calls": False}
        request |= {"temperature": 0, "max_completion_tokens": 200}
        [whole], [streamed] = api.chat(question, **request).choices, api.streamed(question, **request).choices
        [call], [streamed_call] = whole.message.tool_calls, streamed.message.tool_calls
        self.assertEqual((whole.finish_reason, streamed.finish_reason), ("tool_calls", "tool_calls"))
        self.assertEqual((call.function.name, whole.message.content), ("weather", None))
        self.assertEqual(call.function.arguments, streamed_call.function.arguments)
        Weather.model_validate_json(call.function.arguments)
        return [*question, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow."}]

    def test_a_tool_call_and_its_result(self):
        self.check_call(API, "required")
        messages = self.check_call(API, NAMED)
        [answer] = API.chat(messages, tools=[TOOL], tool_choice="none").choices
        self.assertTrue(answer.message.content)
        self.assertIsNone(answer.message.tool_calls)
        self.assertTrue(API.say(tools=[TOOL], tool_choice="auto"))

    def test_every_form_of_tool_call(self):
        """The template's signs choose the form, and the grammar makes even this model write it."""
        bar = "\N{FULLWIDTH VERTICAL LINE}"
        deepseek = f"<{bar}tool▁calls▁begin{bar}>"
        forms = {
            "qwen": '<tool_call> {"name":',
            "llama-3": "<|start_header_id|>ipython",
            "mistral": "[TOOL_CALLS]",
            "mistral-v11": "[TOOL_CALLS][ARGS]",
            "deepseek-v3": deepseek + "```json",
            "deepseek-v3.1": deepseek,
            "kimi-k2": "<|tool_calls_section_begin|>",
        }
        for form, signs in forms.items():
            with self.subTest(form), served(template=f"{{# {signs} #}}{TURNS}") as api:
                self.assertEqual(api.root.get("/props", cast_to=object)["tool_call_form"], form)
                self.check_call(api, NAMED)

    def test_reasoning_and_template_variables(self):
        ending = "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
        messages = []
        for country, city in (("Spain", "Madrid"), ("Italy", "Rome"), ("Japan", "Tokyo")):
            messages.append({"role": "user", "content": f"What is the capital of {country}?"})
            messages.append({"role": "assistant", "content": f"<think>I recall {country}.</think>{city}"})
        messages += FRANCE
        with served(template=TURNS + ending) as api:
            thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
            message = api.chat(messages, **thinking).choices[0].message
            self.assertIn("France", message.reasoning_content)
            self.assertEqual(message.content, "Paris")
            deltas = [chunk.choices[0].delta for chunk in api.chat(messages, stream=True, **thinking)]
            streamed = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
            self.assertEqual(streamed, message.reasoning_content)
            self.assertFalse(hasattr(api.chat(messages).choices[0].message, "reasoning_content"))

    def test_a_template_that_refuses(self):
        template = "{{ raise_exception('Roles must alternate') }}"
        with (
            served(template=template) as api,
            self.assertRaisesRegex(openai.BadRequestError, "must alternate"),
        ):
            api.chat()


class Scheduling(unittest.TestCase):
    def test_greedy_is_the_same_alone_among_eight_and_from_a_reused_prefix(self):
        system = {"role": "system", "content": "You keep a lighthouse on a rocky coast. " * 30}
        chats = [[system, {"role": "user", "content": f"Describe day {day}." * day}] for day in range(1, 9)]

        def ask(messages, reuse):
            reply = API.chat(messages, logprobs=True, top_logprobs=3, extra_body={"cache_prompt": reuse})
            self.assertEqual(reply.usage.prompt_tokens_details.cached_tokens >= 256, reuse)
            return reply.choices

        alone = [ask(messages, False) for messages in chats]
        with ThreadPoolExecutor(8) as pool:
            steps = API.metric("steps_total")
            self.assertEqual(list(pool.map(ask, chats, [False] * 8)), alone)
            self.assertLess(API.metric("steps_total") - steps, 4 * 24, "the requests did not share steps")
            self.assertEqual(list(pool.map(ask, chats, [True] * 8)), alone)
            self.assertEqual(list(pool.map(ask, [chats[0]] * 8, [True] * 8)), [alone[0]] * 8)
        self.assertEqual(ask(chats[3], True), alone[3])

    def test_health_answers_in_a_long_prefill_and_a_hang_up_ends_it(self):
        computed, cancelled = API.metric("prompt_tokens_total"), API.metric("sequences_cancelled_total")
        with API.client.completions.create(model="any", prompt=list(range(100, 2500)), stream=True):
            while not API.metric("sequences_running"):
                time.sleep(0.01)
            self.assertEqual(API.root.get("/health", cast_to=object), {"status": "ok"})
        while API.metric("sequences_running"):
            time.sleep(0.01)
        self.assertEqual(API.metric("sequences_cancelled_total"), cancelled + 1)
        self.assertLess(API.metric("prompt_tokens_total") - computed, 2400)


class Operation(unittest.TestCase):
    def test_models_tokens_and_properties(self):
        self.assertEqual([model.id for model in API.client.models.list()], ["smol"])
        self.assertEqual(API.client.models.retrieve("smol").id, "smol")
        tokens = API.root.post("/tokenize", body={"content": "Grüße 🦙"}, cast_to=object)
        self.assertEqual(API.root.post("/detokenize", body=tokens, cast_to=object), {"content": "Grüße 🦙"})
        self.assertEqual(API.root.get("/props", cast_to=object)["total_slots"], API.metric("slots"))

    def test_errors(self):
        with self.assertRaises(openai.AuthenticationError):
            API.client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.NotFoundError):
            API.root.get("/v1/none", cast_to=object)
        with self.assertRaisesRegex(openai.BadRequestError, "cannot embed texts"):
            API.client.embeddings.create(model="any", input="text")
        with self.assertRaises(openai.BadRequestError) as caught:
            API.chat(top_p=7)
        self.assertEqual((caught.exception.param, caught.exception.type), ("top_p", "invalid_request_error"))
        with self.assertRaises(openai.APIStatusError) as caught:
            API.chat([{"role": "user", "content": "x" * (9 << 20)}])
        self.assertEqual(caught.exception.status_code, 413)

    def test_limits_sigterm_and_the_log(self):
        with served("-np", 1, "--max-queue", 1, "--idle-timeout", 1) as api:
            with socket.create_connection(("127.0.0.1", api.server.port), timeout=60) as idle:
                self.assertEqual(idle.recv(1), b"")
            request = {"stream": True, "max_completion_tokens": 100, "extra_body": {"ignore_eos": True}}
            streams = [api.chat(STORY, **request) for _ in range(2)]
            with self.assertRaises(openai.RateLimitError):
                api.chat()
            api.server.process.terminate()
            for stream in streams:
                self.assertEqual(list(stream)[-1].choices[0].finish_reason, "length")
            log = api.server.process.communicate(timeout=60)[1]
            self.assertEqual(api.server.process.returncode, 0)
            self.assertIn("100 new", log)
            self.assertNotIn("lighthouse", log)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("-t", type=int, default=0, help="threads of each server (default: all)")
    serving.add_commands_flag(parser)
    ARGUMENTS, rest = parser.parse_known_args()
    # The client marks /v1/completions as deprecated.
    unittest.main(argv=[sys.argv[0], *rest], warnings="ignore")
