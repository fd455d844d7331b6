"""The graph as a torch module: hooks, replaced layers, names, and a tied head."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from workbench import InputError, step35
from workbench.graph.trace import Tap

TOKENS = torch.tensor([[5, 6, 7, 8, 30, 2]])


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


@pytest.fixture
def own(flash):
    return copy.deepcopy(flash)


@pytest.fixture
def tied(flash):
    tensors = {name: t.clone() for name, t in flash.named_parameters() if name != "output.weight"}
    return step35.Step35(replace(flash.config, tied=True), tensors)


def test_tensors_have_their_gguf_names(flash):
    assert list(flash.state_dict()) == list(flash.config.shapes())


def test_the_hook_of_every_module_fires(own):
    containers, fired = (nn.ModuleList, nn.ParameterDict), set()
    modules = {module for module in own.modules() if not isinstance(module, containers)}
    for module in modules:
        module.register_forward_hook(lambda module, *_: fired.add(module))
    own(TOKENS)
    assert fired == modules


@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_a_changed_layer_acts_and_carries_over(how, own, flash):
    if how == "hook":
        own.blk[1].attn_v.register_forward_hook(lambda _, __, output: 2 * output)
    else:
        own.blk[1].attn_v = Doubled(own.blk[1].attn_v)
    edited = flash.replace(edits={"Vcur-1": lambda v: 2 * v})
    assert torch.equal(own(TOKENS), edited(TOKENS)) and not torch.equal(own(TOKENS), flash(TOKENS))
    for change in (step35.TopK(1), step35.Window(2), step35.Clamp(0.1), step35.ZeroRouterBias()):
        changed = change.apply(edited)
        built = step35.Step35(changed.config, changed.state_dict())
        expected = built(TOKENS, edits=dict(edited.edits))
        assert torch.equal(change.apply(own)(TOKENS), expected), change
        assert not torch.equal(own(TOKENS), expected), change


def test_changing_a_copy_leaves_the_model_alone(own, flash):
    other = own.replace()
    assert other.blk[0].attn_q.weight is own.blk[0].attn_q.weight
    other.blk[0].register_forward_hook(lambda _, __, output: 0 * output)
    other.blk[1].attn_v = Doubled(other.blk[1].attn_v)
    assert torch.equal(own(TOKENS), flash(TOKENS))
    with pytest.raises(InputError, match=r"output\.weight has shape \(2, 2\)"):
        own.replace(tensors={"output.weight": torch.zeros(2, 2)})


def test_a_repeated_block_has_its_own_place_in_the_cache(own, flash):
    own.blk[3], cache = own.blk[2], step35.Cache()
    stepwise = torch.cat([own(token, cache=cache) for token in TOKENS.split(1, 1)], 1)
    torch.testing.assert_close(stepwise, own(TOKENS), atol=1e-4, rtol=0)
    assert not torch.equal(own(TOKENS), flash(TOKENS))


def test_no_trace_point_is_left_off_the_list(flash, monkeypatch):
    passed = []
    monkeypatch.setattr(Tap, "wants", lambda *_: True)
    monkeypatch.setattr(Tap, "__call__", lambda tap, name, x: passed.append(name + tap.suffix) or x)
    model = flash.replace(replace(flash.config, gating="softmax after selection"))
    model(TOKENS)
    assert passed == model.config.trace_points()


def test_a_tied_head_is_the_embedding_and_counts_once(tied, flash):
    table = tied.get_parameter("token_embd.weight")
    assert tied.get_parameter("output.weight") is table
    assert tied.config.parameters == sum(p.numel() for p in tied.parameters())
    assert tied.config.parameters == flash.config.parameters - table.numel()
    assert torch.equal(tied(TOKENS), flash.replace(tensors={"output.weight": table})(TOKENS))


def test_a_new_embedding_keeps_the_tie_and_a_new_head_ends_it(tied):
    new, table = torch.randn(96, 32), tied.token_embd.weight
    both = tied.replace(tensors={"token_embd.weight": new})
    assert both.config.tied and both.output.weight is both.token_embd.weight
    assert torch.equal(both.output.weight, new) and tied.output.weight is table
    tensors = dict(tied.named_parameters()) | {"output.weight": new}
    for apart in (tied.replace(tensors=tensors), step35.Step35(tied.config, tensors)):
        assert not apart.config.tied and apart.token_embd.weight is table
        assert torch.equal(apart.output.weight, new)
