"""SmolVLM names a colour and reads a word, through the command line and the openai and anthropic clients.

    pip install pytest pillow openai anthropic
    SINTER_BIN=target/release pytest bench/test_images.py

It downloads SmolVLM-256M-Instruct.
"""

import base64
import io
import subprocess
import urllib.request

import anthropic
import openai
import pytest
from PIL import Image, ImageDraw, ImageFont
from serving import BIN, compile_plan, serving

COLOUR, WORD = "What colour is the circle?", "What word is written in the image?"
CASES = [(COLOUR, "red", "png"), (COLOUR, "blue", "jpeg"), (WORD, "HELLO", "png"), (WORD, "GARDEN", "jpeg")]


def drawing(question, answer, kind):
    image, file = Image.new("RGB", (640, 480), "white"), io.BytesIO()
    if question == COLOUR:
        ImageDraw.Draw(image).ellipse((170, 90, 470, 390), answer)
    else:
        ImageDraw.Draw(image).text((320, 240), answer, "black", ImageFont.load_default(110), "mm")
    image.save(file, kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """With one tile for each image, which is quick."""
    path = tmp_path_factory.mktemp("plans") / "smol.plan"
    return compile_plan("hf:HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0", path, "--image-max-tokens=64")


@pytest.fixture(scope="module")
def url(plan):
    with serving(plan) as address:
        yield address


def encoded_images(url):
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        return next(float(line.split()[-1]) for line in reply if line.startswith(b"sinter_encoded_images"))


@pytest.mark.parametrize(("question", "answer", "kind"), CASES)
def test_the_command(plan, tmp_path, question, answer, kind):
    (file := tmp_path / f"drawing.{kind}").write_bytes(drawing(question, answer, kind))
    command = [BIN / "sinter-run", "generate", plan, "--image", file, "-p", question, "-n20", "--temp=0"]
    assert answer.lower() in subprocess.check_output(command, text=True).lower()


@pytest.mark.parametrize(("question", "answer", "kind"), CASES)
def test_both_clients_and_the_second_encodes_nothing(url, question, answer, kind):
    data, before = base64.b64encode(drawing(question, answer, kind)).decode(), encoded_images(url)

    def request(image):
        messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
        return {"model": "smol", "messages": messages, "max_tokens": 20, "extra_body": {"temperature": 0}}

    image = {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{data}"}}
    reply = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(**request(image))
    assert answer.lower() in reply.choices[0].message.content.lower()

    image = {"type": "image", "source": {"type": "base64", "media_type": f"image/{kind}", "data": data}}
    reply = anthropic.Anthropic(base_url=url, api_key="none").messages.create(**request(image))
    assert answer.lower() in reply.content[0].text.lower()
    assert encoded_images(url) == before + 1
