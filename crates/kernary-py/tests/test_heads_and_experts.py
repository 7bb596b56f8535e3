"""What the shared cases leave out of the tokens' scores, the linear JSD and the experts."""

import kernary
import kernary.functional as K
import pytest
import torch
from op_cases import CASES, TEMPERED, assert_near, assert_same, in_f64, results, tempered, token_scores


def test_the_scores_that_have_no_gradient(device):
    x, weight, labels = CASES["linear_log_probs"].inputs(device)
    scores, z, kept = (
        K.linear_log_probs(x / 4, weight, labels, **TEMPERED),
        tempered(x, weight, **TEMPERED),
        labels >= 0,
    )
    assert [score.requires_grad for score in scores] == [True, True, False, False, False]
    assert_same([scores.top_token], [z.argmax(-1).where(kept, -1)])
    assert_near(scores[3:], [z.mean(-1) * kept, z.softmax(-1).square().sum(-1).log() * kept])


def test_a_log_probability_near_zero_keeps_its_digits(device):
    gaps = torch.tensor([[1.0], [3.0], [12.0], [40.0]], device=device, requires_grad=True)
    weight, labels = torch.tensor([[1.0], [0.0]], device=device), torch.zeros(4, dtype=torch.int64, device=device)
    found = K.linear_log_probs(gaps, weight, labels).log_probs
    torch.testing.assert_close(found, torch.nn.functional.logsigmoid(gaps)[:, 0], rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), gaps)[0], torch.sigmoid(-gaps), rtol=1e-5, atol=0)


def test_the_linear_jsd_gives_the_students_entropy_and_takes_a_teacher_of_another_dtype(device):
    x, weight, teacher_x, teacher_weight, labels = CASES["linear_jsd"].inputs(device)
    teacher = teacher_x.bfloat16(), teacher_weight.bfloat16()
    loss, entropy = K.linear_jsd(x / 4, weight, *teacher, labels, reduction="sum", return_entropy=True)
    assert loss.requires_grad and not entropy.requires_grad
    assert_near([entropy], [token_scores(x, weight, labels)[1]])
    assert_near([K.linear_jsd(x / 4, weight, *teacher) * 10], [K.linear_jsd(x / 4, weight, *teacher, reduction="sum")])


@pytest.mark.parametrize("name", ["linear_log_probs", "linear_jsd", "experts", "experts-transposed"])
def test_autocast_multiplies_in_16_bits_and_leaves_gradients_in_f32(name, device):
    case = CASES[name]
    inputs = case.inputs(device)
    found = results(torch.autocast(device.type, torch.bfloat16)(case.fused), inputs)
    assert {tensor.dtype for tensor in found} == {torch.float32}
    assert not torch.equal(found[0], results(case.fused, inputs)[0])
    assert not torch.equal(found[-1], found[-1].bfloat16().float())
    assert_near(found, results(case.plain, in_f64(inputs)), torch.bfloat16)


def test_frozen_experts_keep_only_the_first_layers_outputs(device):
    x, weights, first, second, index = CASES["experts"].inputs(device)
    y = K.experts(x, index, weights.detach(), first.detach(), second.detach())
    hidden, *given = y.grad_fn.saved_tensors
    assert hidden.shape == (5, 2, 32)
    assert [it.data_ptr() for it in given if it is not None] == [
        it.data_ptr() for it in (x, index, weights, first, second)
    ]
    assert_same(
        torch.autograd.grad(y.sum(), x), torch.autograd.grad(K.experts(x, index, weights, first, second).sum(), x)
    )
    with torch.no_grad():
        assert_same([K.experts(x, index, weights, first, second)], [y])


@pytest.mark.parametrize("expert", [-1, 4])
def test_a_bad_expert_is_raised(expert, device):
    x, weights, first, second, index = CASES["experts"].inputs(device)
    index[1, 1] = expert
    with pytest.raises(kernary.FaultError, match=f"`top_k_index` holds {expert} at position 3"):
        K.experts(x, index, weights, first, second)
        kernary.synchronize()


def test_a_bad_label_is_raised(device):
    x, weight, labels = CASES["linear_log_probs"].inputs(device)
    with pytest.raises(kernary.FaultError, match="`labels` holds 37 at position 2"):
        K.linear_log_probs(x, weight, labels + (labels == 36))
        kernary.synchronize()


def test_a_cuda_graph_of_the_experts_follows_new_choices(cuda):
    case = CASES["experts"]
    inputs = case.inputs(cuda, torch.bfloat16)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        results(case.fused, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = results(case.fused, inputs)
    inputs[-1].fill_(1)
    graph.replay()
    assert_same(found, results(case.fused, inputs))
