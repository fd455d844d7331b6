"""A miniature of each family that GGUF is written for, with the kind of tokenizer that it has."""

import copy
import json
import shutil
from functools import cache

import sentencepiece
import torch
import transformers
from builders import TINY_LLAMA

from workbench import convert, models
from workbench.checkpoints.tokenizers import load_tokenizer

PROMPT = "The people of the United States, in 1787: def add(first, second): return first + second"
SIZES = {
    "vocab_size": 1056,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
QWEN3_MOE = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sample_text():
    text = "".join(text.content[:4000] for text in models.default_texts())
    return text + "I'LL pay 1234567 or 3.14...\n\n     naïve 你好 🙂 camelCase  "


def edit_json(path, **changes):
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(old | changes))


def byte_level(split=None, *, whole_words=False, bos=False, **changes):
    def write(folder):
        for path in TINY_LLAMA.glob("tokenizer*"):
            shutil.copyfile(path, folder / path.name)
        whole = json.loads((folder / "tokenizer.json").read_bytes()) | changes
        whole["model"]["ignore_merges"] = whole_words
        if split:
            cut = {
                "type": "Split",
                "pattern": {"Regex": split},
                "behavior": "Isolated",
                "invert": False,
            }
            steps = [cut, whole["pre_tokenizer"] | {"use_regex": False}]
            whole["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        edit_json(folder / "tokenizer.json", **whole)
        if bos:
            start = {"bos_token": "<|endoftext|>", "add_bos_token": True}
            transformers.AutoTokenizer.from_pretrained(folder, **start).save_pretrained(folder)

    return write


def lone_sentencepiece(folder):
    """Trained with Llama 2's settings."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample_text()[:-30].splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=1000,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            num_threads=1,
            minloglevel=2,
        )


def converted_sentencepiece(folder):
    lone_sentencepiece(folder)
    transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()


def gemma(*special, spaces=False):
    """With `spaces`, runs of spaces are added tokens, as in Gemma 3."""

    def write(folder):
        converted_sentencepiece(folder)
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        names = {"<s>": "<bos>", "</s>": "<eos>"}
        vocab = {names.get(token, token): n for token, n in model["vocab"].items()}
        merges = list(map(tuple, model["merges"]))
        tokenizer = transformers.GemmaTokenizer(vocab, merges, add_bos_token=True)
        runs = [token for token in vocab if spaces and len(token) > 1 and not token.strip("▁")]
        tokenizer.add_tokens([transformers.AddedToken(run, normalized=False) for run in runs])
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.save_pretrained(folder)

    return write


qwen = byte_level(WORDS.replace("DIGITS", r"\p{N}"), normalizer={"type": "NFC"})
llama3 = byte_level(WORDS.replace("DIGITS", r"\p{N}{1,3}"), whole_words=True, bos=True)
tekken = byte_level(TEKKEN, whole_words=True, bos=True)
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}

# By name: model_type, GGUF architecture, tokenizer, config.
MINIATURES = {
    "llama2": ("llama", "llama", lone_sentencepiece, {"rope_parameters": LINEAR}),
    "llama3": ("llama", "llama", llama3, {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", "llama", tekken, {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("mixtral", "llama", converted_sentencepiece, EXPERTS),
    "qwen2": ("qwen2", "qwen2", qwen, {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen3", qwen, {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", "qwen3moe", qwen, QWEN3_MOE),
    "granitemoe": ("granitemoe", "granitemoe", byte_level(), EXPERTS | GRANITE),
    "gpt2": ("gpt2", "gpt2", byte_level(), {}),
}


def miniature(folder, model_type, write_tokenizer, config, *, gain=1.0, **saving):
    """Every tensor is random and large, norms and biases too, so that any mix-up shows.

    `gain` is the mean of the norms' weights.
    """
    torch.manual_seed(0)
    if "text_config" in config:
        auto = transformers.AutoModelForImageTextToText
        config = config | {"text_config": SIZES | config["text_config"]}
    else:
        auto, config = transformers.AutoModelForCausalLM, SIZES | config
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config))
    module = auto.from_config(config).eval().requires_grad_(False)
    scalars = [pair for pair in module.named_buffers() if pair[0].endswith("layer_scalar")]
    for name, tensor in [*module.named_parameters(), *scalars]:
        is_gain = tensor.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        tensor.normal_(gain * is_gain, 0.3 if tensor.ndim == 1 else 0.15)
    module.save_pretrained(folder, **saving)
    write_tokenizer(folder)
    return module


def converted_once(build, tmp_path_factory):
    """Return a function from a family to its folder, its module and its float32 GGUF."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family) / family
        module = build(family, folder)
        return folder, module, convert.to_gguf(folder, folder.with_suffix(".gguf"), "f32").paths[0]

    return make


def tokenizer_of(source):
    return load_tokenizer(models.open_checkpoint(source))
