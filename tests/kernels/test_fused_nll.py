import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import relative

from tpnll.kernels import fused_nll
from tpnll.kernels.fused_nll import token_nll

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@pytest.fixture(scope="module", params=["torch", pytest.param("triton", marks=needs_triton)])
def backend(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_nll, "_uses_triton", lambda _: request.param == "triton")
        patch.setattr(fused_nll, "SLAB", 192)
        yield


def exact(hidden, weight, targets, bias=None, scale=1.0, softcap=None, temperature=1.0):
    logits = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double())) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none")


def problem(rows, vocabulary, width, dtype=torch.float32):
    torch.manual_seed(rows + vocabulary)
    tensors = torch.randn(rows, width), torch.randn(vocabulary, width) / width**0.5, torch.randn(vocabulary)
    return *(t.to(DEVICE, dtype).requires_grad_() for t in tensors), torch.randint(vocabulary, (rows,)).to(DEVICE)


def test_tiny_nlls_and_the_gradient_of_their_logarithm_are_accurate(backend):
    hidden, weight, _, targets = problem(70, 500, 96)
    direction = weight[targets] / weight[targets].square().sum(1, keepdim=True)
    hidden = (0.2 * hidden + torch.linspace(-5, 29, 70, device=DEVICE)[:, None] * direction).detach().requires_grad_()
    found, expected = token_nll(hidden, weight, targets), exact(hidden, weight, targets)
    assert expected.min() < 1e-8 and expected.max() > 10
    assert (found / expected - 1).abs().max() < 1e-4
    ours, theirs = (torch.autograd.grad(nll.log().sum(), hidden)[0] for nll in (found, expected))
    assert max(relative(a, b) for a, b in zip(ours, theirs, strict=True)) < 1e-4


@settings(max_examples=20)
@given(
    st.sampled_from([1, 3, 65, 130]),
    st.sampled_from([2, 65, 193, 401]),
    st.sampled_from([1, 17, 40]),
    st.booleans(),
    st.sampled_from([{}, {"scale": 0.4}, {"softcap": 1.5}, {"scale": 2.0, "softcap": 3.0, "temperature": 0.7}]),
)
def test_values_and_gradients_equal_fp64(backend, rows, vocabulary, width, has_bias, options):
    hidden, weight, bias, targets = problem(rows, vocabulary, width)
    targets[0], targets[1::3] = vocabulary - 1, -100
    upstream = torch.randn(rows, device=DEVICE) * torch.logspace(0, -3, rows, device=DEVICE)
    upstream[2::5] = 0
    inputs, bias = ([hidden, weight, bias], bias) if has_bias else ([hidden, weight], None)
    found, expected = (f(hidden, weight, targets, bias=bias, **options) for f in (token_nll, exact))
    assert found.dtype == torch.float32 and relative(found, expected) < 1e-5 and not found[1::3].any()
    gradients = (torch.autograd.grad((nll * upstream).sum(), inputs) for nll in (found, expected))
    assert all(relative(ours, theirs) < 2e-5 for ours, theirs in zip(*gradients, strict=True))


@needs_triton
@pytest.mark.parametrize(("size", "tile"), [(size, tile) for size, tiles in fused_nll.TILES.items() for tile in tiles])
def test_every_tile_that_tuning_may_choose_is_right(size, tile, monkeypatch):
    monkeypatch.setattr(fused_nll, "_uses_triton", lambda _: True)
    monkeypatch.setattr(fused_nll, "TILES", {size: [tile]})
    monkeypatch.setattr(fused_nll, "_tuner", fused_nll._tuner.__wrapped__)
    hidden, weight, _, targets = problem(tile[0] + 3, 300, tile[1] + 8, torch.bfloat16 if size == 2 else torch.float32)
    found, expected = token_nll(hidden, weight, targets), exact(hidden, weight, targets)
    assert relative(found, expected) < 1e-5
    gradients = (torch.autograd.grad(nll.sum(), weight)[0] for nll in (found, expected))
    assert relative(*gradients) < (1e-2 if size == 2 else 1e-5)


def test_bf16_is_as_good_as_its_inputs(backend):
    hidden, weight, _, targets = problem(33, 300, 72, torch.bfloat16)
    found, expected = token_nll(hidden, weight, targets), exact(hidden, weight, targets)
    assert relative(found, expected) < 1e-5
    gradients = (torch.autograd.grad(nll.sum(), [hidden, weight]) for nll in (found, expected))
    assert all(relative(ours, theirs) < 1e-2 for ours, theirs in zip(*gradients, strict=True))


def test_autocast_rounds_the_inputs_but_not_the_logits(backend):
    hidden, weight, _, targets = problem(9, 300, 32)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = token_nll(hidden, weight, targets)
    assert relative(found, exact(hidden.bfloat16(), weight.bfloat16(), targets)) < 1e-5
    assert torch.autograd.grad(found.sum(), weight)[0].dtype == torch.float32


def test_no_rows_give_a_zero_gradient(backend):
    hidden, weight, bias, targets = problem(0, 70, 16)
    nll = token_nll(hidden, weight, targets, bias=bias)
    nll.sum().backward()
    assert nll.shape == (0,) and not weight.grad.any() and not bias.grad.any()


def test_a_frozen_head_costs_no_product(backend):
    from torch.utils.flop_counter import FlopCounterMode

    def backward_flops(trainable):
        hidden, weight, _, targets = problem(8, 300, 16)
        nll = token_nll(hidden, weight.requires_grad_(trainable), targets)
        with FlopCounterMode(display=False) as counter:
            nll.sum().backward()
        return counter.get_total_flops()

    assert backward_flops(True) - backward_flops(False) == 2 * 8 * 300 * 16


def test_bad_arguments_are_refused():
    hidden, weight = torch.zeros(2, 4), torch.zeros(5, 4)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        token_nll(hidden, weight, torch.tensor([0, 5]))
    with pytest.raises(ValueError, match=r"Expected \[N, D\]"):
        token_nll(hidden, weight, torch.tensor([0]))
    with pytest.raises(ValueError, match="temperature"):
        token_nll(hidden, weight, torch.tensor([0, 1]), temperature=0)
