import shutil

import pytest
import torch
from builders import STEP35, TINY_LLAMA, save_with_tokenizer

from workbench import models, step35


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model():
    return models.load_model(TINY_LLAMA)


@pytest.fixture(scope="session")
def flash():
    """Random weights with the real Step35's features, and no tokenizer."""
    return step35.load(STEP35 / "flash-like.gguf").requires_grad_(False)


@pytest.fixture(scope="session")
def bundled():
    return step35.load()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def folder(tmp_path):
    """A copy of the tiny Llama that a test may damage."""
    return shutil.copytree(TINY_LLAMA, tmp_path / "model")


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=1024,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    return save_with_tokenizer(GPT2LMHeadModel(config), tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def moe_folder(tmp_path_factory):
    """Eight stacked experts, of which the router's bias keeps number 5 idle."""
    from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

    torch.manual_seed(0)
    config = Glm4MoeConfig(
        vocab_size=1024,
        hidden_size=32,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        n_routed_experts=8,
        num_experts_per_tok=2,
        first_k_dense_replace=0,
        max_position_embeddings=64,
    )
    module = Glm4MoeForCausalLM(config)
    router = module.model.layers[0].mlp.gate
    torch.nn.init.normal_(router.weight)
    router.e_score_correction_bias[5] = -1e9
    return save_with_tokenizer(module, tmp_path_factory.mktemp("moe"), save_original_format=False)
