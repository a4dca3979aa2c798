"""The openai client and LlamaIndex index and search a small corpus through the server.

    pip install pytest openai llama-index-embeddings-openai-like llama-index-postprocessor-tei-rerank
    SINTER_BIN=target/release pytest bench/test_retrieval.py

It downloads all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2.
"""

import numpy as np
import openai
import pytest
from embeddings import MINILM, RERANKER
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference
from serving import compile_plan, serving

CORPUS = {
    "Which animal purrs?": "Cats make a low rumbling sound when they are content.",
    "How do I get bread to rise?": "Yeast ferments the sugars in dough and fills it with gas.",
    "What causes the tides?": "The Moon's gravity pulls the oceans into two bulges.",
    "My laptop will not charge": "Check the power adapter, then replace the notebook's battery.",
    "Capital of Japan": "Tokyo (東京) is the seat of the Japanese government.",
    "When are taxes due?": "Income returns must be filed by the fifteenth of April.",
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    embedder = compile_plan(f"hf:{MINILM}:Q8_0", folder / "minilm.plan")
    with serving(embedder, compile_plan(f"hf:{RERANKER}", folder / "reranker.plan")) as address:
        yield address


def test_the_openai_client_finds_each_answer(url):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings.create

    def embed(texts, **fields):
        return np.array([item.embedding for item in create(model="minilm", input=texts, **fields).data])

    documents = embed(list(CORPUS.values()))
    assert (embed(list(CORPUS)) @ documents.T).argmax(1).tolist() == list(range(len(CORPUS)))
    assert np.array_equal(np.float32(embed(list(CORPUS.values()), encoding_format="float")), documents)
    assert np.array_equal(embed([[101, 7592, 102]]), embed("Hello"))
    assert embed("Hello", dimensions=64).shape == (1, 64)
    with pytest.raises(openai.BadRequestError, match="index 1 has 602 tokens, and the context holds 512"):
        embed(["short", "word " * 600])


def test_llama_index_retrieves_and_reranks(url):
    model = OpenAILikeEmbedding(model_name="minilm", api_base=f"{url}/v1", api_key="none")
    index = VectorStoreIndex.from_documents([Document(text=t) for t in CORPUS.values()], embed_model=model)
    reranker = TextEmbeddingInference(base_url=url, top_n=1)
    for question, answer in CORPUS.items():
        found = index.as_retriever(similarity_top_k=3).retrieve(question)
        assert found[0].text == answer
        assert [node.text for node in reranker.postprocess_nodes(found[::-1], query_str=question)] == [answer]
