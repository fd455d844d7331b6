"""Train the bundled model: python scripts/train_sample_model.py OUT_FOLDER

An interrupted run goes on from OUT_FOLDER.state when the same command is given again.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from sample_corpus import corpus
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.files import atomic_file, atomic_folder
from workbench.core.progress import progress
from workbench.families.step35 import hub_name, step3p5_plan
from workbench.graph.config import Config
from workbench.graph.step35 import Step35
from workbench.graph.trace import Trace

END = "<|endoftext|>"
SLIDING = [layer % 4 != 0 for layer in range(8)]
HUB_CONFIG = {
    "architectures": ["Step3p5ForCausalLM"],
    "model_type": "step3p5",
    "torch_dtype": "bfloat16",
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": len(SLIDING),
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 4,
    "num_attention_groups": 2,
    "head_dim": 32,
    "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in SLIDING],
    "sliding_window": 32,
    "attention_other_setting": {
        "attention_type": "sliding_attention",
        "num_attention_heads": 6,
        "num_attention_groups": 2,
        "head_dim": 32,
    },
    "rope_theta": [1e3 if sliding else 1e4 for sliding in SLIDING],
    "partial_rotary_factors": [1.0 if sliding else 0.5 for sliding in SLIDING],
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 2.0,
        "original_max_position_embeddings": 256,
        "low_freq_factor": 1.0,
        "high_freq_factor": 32.0,
    },
    "yarn_only_types": ["full_attention"],
    "use_qk_norm": True,
    "use_head_wise_attn_gate": True,
    "zero_centered": True,
    "use_moe": True,
    "moe_layers_enum": "2,3,4,5,6,7",
    "moe_num_experts": 16,
    "moe_top_k": 2,
    "moe_intermediate_size": 64,
    "share_expert_dim": 64,
    "moe_router_activation": "sigmoid",
    "moe_router_scaling_factor": 3.0,
    "norm_expert_weight": True,
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
    "swiglu_limits": [0.0] * 6 + [3.0, 3.0],
    "swiglu_limits_shared": [0.0] * 7 + [5.0],
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TOKENS_PER_DOMAIN = {"prose": 1536, "code": 1024, "records": 512}
WARM_UP, COOL_DOWN_SHARE, LONG_SHARE = 50, 0.6, 0.25
MUON_RATE, ADAM_RATE, BIAS_RATE, DECAY = 0.01, 3e-3, 3e-3, 0.05


def untrained(config: Config) -> Step35:
    def start(name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        # Branches start nearly silent, and gates half open.
        quiet = any(part in name for part in ("output", "down", "attn_gate"))
        return torch.randn(shape) * (0.1 if quiet else 1.0) / math.sqrt(shape[-1])

    tensors = {name: start(name, shape) for name, shape in config.shapes().items()}
    tensors["token_embd.weight"] *= 4
    return Step35(config, tensors)


def orthogonalized(update: Tensor) -> Tensor:
    """Muon's step: Newton-Schulz rounds push each matrix's singular values towards 1."""
    tall = update.shape[-2] > update.shape[-1]
    x = update.mT if tall else update
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.mT * math.sqrt(update.shape[-2] / update.shape[-1]) if tall else x


def train(model: Step35, streams: dict[str, Tensor], steps: int, state: Path) -> None:
    named = dict(model.named_parameters())
    # torch's own Muon takes no stacks of experts, and works in bfloat16, which CPUs run slowly.
    momenta = {
        name: torch.zeros_like(weight)
        for name, weight in named.items()
        if name.startswith("blk") and weight.ndim > 1 and weight.shape[-2] > model.config.experts
    }
    others = [w for name, w in named.items() if name not in momenta and "bias" not in name]
    adam = torch.optim.AdamW(others, ADAM_RATE, (0.9, 0.95), weight_decay=0.0, fused=True)
    first = 0
    if state.exists():
        first, weights, momenta, moments, generator = torch.load(state)
        model.load_state_dict(weights)
        adam.load_state_dict(moments)
        torch.set_rng_state(generator)
    for step in progress(range(first, steps), "training"):
        pace = min((step + 1) / WARM_UP, 1.0, (1 - step / steps) / COOL_DOWN_SHARE)
        # Short windows are cheaper; the last steps teach the full context.
        length = model.config.context // (1 if step >= (1 - LONG_SHARE) * steps else 2)
        rows = [
            stream.unfold(0, length + 1, 1)[
                torch.randint(len(stream) - length, (TOKENS_PER_DOMAIN[domain] // length,))
            ]
            for domain, stream in streams.items()
        ]
        batch, trace = torch.cat(rows), Trace("ffn_moe_topk")
        logits = model(batch[:, :-1], trace=trace)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        model.zero_grad()
        loss.backward()
        adam.param_groups[0]["lr"] = ADAM_RATE * pace
        adam.step()
        with torch.no_grad():
            for name, momentum in momenta.items():
                gradient = named[name].grad
                update = orthogonalized(gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95))
                named[name].mul_(1 - MUON_RATE * pace * DECAY).sub_(update, alpha=MUON_RATE * pace)
            # Balancing needs no loss term: a busy expert's bias falls, and an idle one's rises.
            for layer, choice in trace.layers("ffn_moe_topk").items():
                load = choice.flatten().bincount(minlength=model.config.experts).float()
                bias = named[f"blk.{layer}.exp_probs_b.bias"]
                bias += BIAS_RATE * max(pace, 0.1) * (load.mean() - load).sign()
                bias -= bias.mean()
        if step % 100 == 0:
            print(f"step {step}: {loss.item():.3f} nats per token", flush=True)
            with atomic_file(state) as file:
                so_far = model.state_dict(), momenta, adam.state_dict(), torch.get_rng_state()
                torch.save((step + 1, *so_far), file)


def save(model: Step35, bpe: ByteLevelBPETokenizer, folder: Path) -> None:
    tensors = {
        hub_name(name): (weight - 1 if name.endswith("norm.weight") else weight).detach().bfloat16()
        for name, weight in model.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    bpe.save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    for name, settings in (("config", HUB_CONFIG), ("tokenizer_config", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(settings, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=2600)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    config, _ = step3p5_plan(TypedKeys(HUB_CONFIG), None)
    state = Path(f"{arguments.out}.state")
    with atomic_folder(arguments.out) as out:
        documents, _ = corpus()
        bpe = ByteLevelBPETokenizer()
        # Records would fill the vocabulary with numbers, so only a few of them have a say.
        sample = documents["prose"] + documents["code"] + documents["records"][:100]
        bpe.train_from_iterator(
            sample, config.vocabulary, special_tokens=[END], show_progress=False
        )
        streams = {
            domain: torch.tensor([i for text in bpe.encode_batch(texts) for i in (*text.ids, 0)])
            for domain, texts in documents.items()
        }
        for domain, texts in documents.items():
            print(
                f"{domain}: {len(''.join(texts).encode()):,} bytes, {len(streams[domain]):,} tokens"
            )
        model = untrained(config)
        train(model, streams, arguments.steps, state)
        save(model, bpe, out)
    state.unlink()
