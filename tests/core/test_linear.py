import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import flat_gradient, naive_nll, relative, save_tiny, tiny_model
from torch.utils.flop_counter import FlopCounterMode

from tpnll import models
from tpnll.agents.local import load_frozen
from tpnll.episodes import Prompting
from tpnll.models import linear

pytestmark = pytest.mark.skipif(not models.HAS_ONEDNN, reason="needs a CPU with AVX-512")


@given(st.sampled_from([(), (0,), (1,), (37,), (2, 5)]), st.booleans(), st.booleans(), st.booleans())
def test_values_and_gradients_equal_fp64(rows, has_bias, frozen, strided):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*rows, 514 if strided else 257), torch.randn(300, 257), torch.randn(300)
    inputs = [x.requires_grad_(), *[weight.requires_grad_(not frozen)][frozen:], *[bias.requires_grad_()][:has_bias]]
    x, bias = x[..., :: 1 + strided], bias if has_bias else None
    found, expected = linear(x, weight, bias), x.double() @ weight.double().T + (bias if has_bias else 0)
    upstream = torch.randn(*rows, 1).expand_as(found)
    gradients = (torch.autograd.grad(y, inputs, upstream.to(y.dtype), retain_graph=True) for y in (found, expected))
    for ours, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        torch.testing.assert_close(ours, theirs.float(), atol=1e-4, rtol=1e-5)


def test_a_loaded_model_uses_them_and_keeps_its_gradient(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4, "initializer_range": 0.05}
    model = load_frozen(models.locate(save_tiny(tmp_path, **sizes), Prompting())).requires_grad_()
    plain = tiny_model(vocab_size=model.config.vocab_size, **sizes)
    for one in model, plain:
        with FlopCounterMode(display=False) as counter:
            naive_nll(one, [1, 2, 3], [4, 5]).sum().backward()
        assert (torch.ops.aten.mm in counter.get_flop_counts().get("Global", {})) == (one is plain)
    assert relative(flat_gradient(model), flat_gradient(plain)) < 1e-5
