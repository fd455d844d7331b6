"""Train the bundled sample model: python scripts/train_sample_model.py OUT_FOLDER"""

import argparse
import ast
import math
import sysconfig
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from workbench.files import atomic_folder
from workbench.models.texts import CODE_MODULES
from workbench.progress import progress

END = "<|endoftext|>"
VOCABULARY, CONTEXT, BATCH, STEPS, PEAK_RATE, WARM_UP = 1024, 256, 8, 2000, 3e-3, 100


def training_texts() -> tuple[str, str]:
    """The standard library's code and its docstrings, less every default text."""
    library = Path(sysconfig.get_path("stdlib"))
    held_out = {name for names in CODE_MODULES.values() for name in names}
    patterns = ["*.py", "asyncio/*.py", "email/*.py", "http/*.py", "logging/*.py"]
    paths = sorted(path for pattern in patterns for path in library.glob(pattern))
    sources = [
        path.read_text(encoding="utf-8")
        for path in paths
        if path.stem not in held_out and not path.stem.startswith("_sysconfigdata")
    ]
    docstrings = [
        ast.get_docstring(node) or ""
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
    ]
    paragraphs = [part for text in docstrings for part in text.split("\n\n") if part[:1].isalpha()]
    return END.join(sources), "\n\n".join(" ".join(part.split()) for part in paragraphs)


def train(out: Path) -> None:
    torch.manual_seed(0)
    texts = training_texts()
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, VOCABULARY, special_tokens=[END], show_progress=False)
    streams = [torch.tensor(bpe.encode(text).ids).unfold(0, CONTEXT, 1) for text in texts]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=3,
        num_key_value_heads=1,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.95), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, math.cos(step / STEPS * math.pi / 2))
    )
    for _ in progress(range(STEPS), "training"):
        batch = torch.cat([stream[torch.randint(len(stream), (BATCH // 2,))] for stream in streams])
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=END)
    with atomic_folder(out) as folder:
        model.to(torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"last training loss: {loss.item():.2f} nats per token")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    train(parser.parse_args().out)
