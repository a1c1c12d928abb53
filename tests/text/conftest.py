import pytest
import transformers


@pytest.fixture(scope="session")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def smollm():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
