import copy

import pytest
import torch
from peft import LoraConfig, PromptEncoderConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import BertConfig, BertForSequenceClassification

from hf_optim import PaZO
from hf_optim.optim.pazo.taps import Taps, find_layout
from tests import tiny
from tests.optim.cases import assert_equal, through_a_file

IDS = torch.randint(300, (4, 9), generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 2, 1, 2])


def classifier(num_labels=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    return BertForSequenceClassification(
        BertConfig(vocab_size=300, num_labels=num_labels, initializer_range=0.2, **sizes)
    ).eval()


def build(name):
    if name == "lora":
        return get_peft_model(tiny.model(), LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")).eval()
    return classifier() if name == "bert" else tiny.model(name).eval()


def loss_of(model, rows=slice(None)):
    labels = CLASSES if isinstance(model, BertForSequenceClassification) else IDS
    return model(input_ids=IDS[rows], labels=labels[rows]).loss


def guided(model, lr=5e-3, **options):
    """With so small a perturbation that the first step, which has one, is exact too."""
    return PaZO(model, lr, 1e-12, relative_lr=True, **options)


def run(model, optimizer, steps):
    for _ in range(steps):
        optimizer.step(lambda: loss_of(model))
    return tiny.weights(model)


def moved(model, before):
    return {name for name, weight in tiny.weights(model).items() if not weight.equal(before[name])}


def tapped(model, closure):
    found = {}

    def record(linear, inputs, gradients):
        found[linear] = found.get(linear, 0) + gradients.flatten(0, -2).T @ inputs.flatten(0, -2)

    taps = Taps(find_layout(model, {weight for weight in model.parameters() if weight.requires_grad}), record)
    with torch.no_grad():
        taps.first_pass(closure)
        taps.second_pass(closure)
    return {name: found[module] for name, module in model.named_modules() if module in found}


@pytest.mark.parametrize(
    ("name", "exact", "guessed"),
    [
        ("llama", ["1.mlp.down_proj"], "1.self_attn.o_proj"),
        ("gemma3", ["1.mlp.down_proj"], "1.self_attn.o_proj"),
        ("lora", ["1.mlp.down_proj.lora_B.default"], "1.self_attn.o_proj.lora_B.default"),
        ("gpt2", ["1.mlp.c_proj"], "1.attn.c_proj"),
        ("bert", ["1.output.dense", "pooler.dense", "classifier"], "1.attention.output.dense"),
    ],
)
def test_the_top_gets_backpropagations_gradient_and_attention_one_near_it(name, exact, guessed):
    model = build(name)
    first, *others = tapped(model, lambda: loss_of(model)).items()
    assert all(weight.grad is None for weight in model.parameters())
    loss_of(model).backward()

    def true(path):
        gradient = model.get_submodule(path).weight.grad
        return gradient.T if name == "gpt2" else gradient

    for (path, gradient), ending in zip(others, exact, strict=True):
        assert path.endswith(ending)
        torch.testing.assert_close(gradient, true(path))
    assert first[0].endswith(guessed) and torch.cosine_similarity(first[1].flatten(), true(first[0]).flatten(), 0) > 0.4


def test_each_call_of_the_model_keeps_its_own_gradient_and_no_grad_is_respected():
    model = build("llama")

    def closure():
        with torch.no_grad():
            weight = loss_of(model)
        return weight * loss_of(model, slice(0, 2)) - loss_of(model, slice(2, 4))

    found = tapped(model, closure)["model.layers.1.mlp.down_proj"]
    closure().backward()
    torch.testing.assert_close(found, model.model.layers[1].mlp.down_proj.weight.grad)


@pytest.mark.parametrize("path", ["classifier", "bert.encoder.layer.1.output.dense"])
def test_steps_follow_the_formulas(path):
    """From backpropagation's gradients, with the preconditioner as a whole matrix."""
    model = classifier().double()
    twin, optimizer = copy.deepcopy(model), guided(model, 0.01)
    seen, moments, decreases, basis = [], [], [], None
    twin.get_submodule(path).register_forward_hook(lambda _, args, output: seen.append((args[0].detach(), output)))
    for step in range(1, 4):
        twin.load_state_dict(model.state_dict())
        (g,) = torch.autograd.grad(loss_of(twin), seen[-1][1])
        x, g = seen[-1][0].flatten(0, -2), g.flatten(0, -2)
        optimizer.probe(lambda: loss_of(model))
        if basis is None:  # it starts at random
            bases = [state["basis"][0] for state in optimizer._progress["guidance"].values() if "basis" in state]
            basis = torch.eye(3).double() if path == "classifier" else bases[0].clone()
        optimizer.step()

        moments.append((g.square().sum(1), x))
        weights, inputs = map(torch.cat, zip(*moments, strict=True))
        mean, square = weights @ inputs / weights.sum(), weights @ inputs**2 / weights.sum()
        variance = square - mean**2
        hessian = (variance + 0.1 * variance.mean() + 1e-5 * square.mean()).diag() + mean.outer(mean) / (
            0.2 * len(mean)
        )
        direction = basis @ basis.T @ g.T @ x @ hessian.inverse()
        decreases.append((direction * (g.T @ x)).sum())
        usual = max(sum(decreases) / step, decreases[-1] / 4)
        expected = twin.get_submodule(path).weight - 30 * 0.01 / 4 * step / 10 * direction / usual  # one layer of four
        torch.testing.assert_close(model.get_submodule(path).weight, expected)
        turn = g.T @ g @ basis
        basis = torch.linalg.qr(basis + 2 * turn / turn.norm()).Q


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, "bert", "lora"])
def test_a_step_lowers_the_loss_by_about_its_rate(name):
    model = build(name)
    before, optimizer = loss_of(model).item(), guided(model, 0.01)
    run(model, optimizer, 1)
    assert optimizer._is_guided and 0.25 < (before - loss_of(model).item()) / (30 * 0.01 / 10) < 1.5


def test_only_guided_layers_move_or_decay():
    model = tiny.model(num_hidden_layers=4)
    before = tiny.weights(model)
    run(model, guided(model, weight_decay=0.1), 3)
    parts = ("self_attn.o_proj", "mlp.down_proj")
    assert moved(model, before) == {f"model.layers.{layer}.{part}.weight" for layer in (2, 3) for part in parts}
    assert all(weight.requires_grad and type(weight) is torch.nn.Parameter for weight in model.parameters())


def test_a_head_alone_takes_one_pass_and_a_body_without_writers_takes_random_directions():
    model, passes = classifier(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    model.bert.encoder.requires_grad_(False)
    model.bert.embeddings.requires_grad_(False)
    optimizer = PaZO(model, 5e-3, relative_lr=True)
    run(model, optimizer, 4)
    assert len(passes) == 2 + 3
    model.bert.encoder.layer[0].attention.self.query.requires_grad_(True)
    before = tiny.weights(model)
    run(model, optimizer, 6)
    assert {"classifier.weight", "bert.encoder.layer.0.attention.self.query.weight"} <= moved(model, before)


def test_a_classifiers_soft_prompt_is_trained_beside_its_head():
    config = PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2, encoder_hidden_size=4)
    model = get_peft_model(classifier(), config).eval()
    before, optimizer = tiny.weights(model), PaZO(model, 5e-3, 0.1, relative_lr=True)
    for _ in range(len(before)):  # one block in each step
        optimizer.step(lambda: model(input_ids=IDS, labels=CLASSES).loss)
    assert moved(model, before) == set(before)


def test_a_loss_without_a_gradient_takes_the_block_rules_steps():
    ends = []
    for preconditioner, as_number in (("block", float), ("guided", torch.Tensor.item), ("guided", torch.Tensor.numpy)):
        model = build("llama")
        optimizer = PaZO(model, 5e-3, relative_lr=True, preconditioner=preconditioner)

        def closure(model=model, as_number=as_number):
            return float(as_number(loss_of(model)))

        if as_number is torch.Tensor.numpy:
            with pytest.warns(UserWarning, match="not guided"):
                optimizer.step(closure)
        else:
            optimizer.step(closure)
        optimizer.step(closure)
        ends.append(tiny.weights(model))
        torch.testing.assert_close(ends[-1], ends[0])


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_micro_batches_add_up(name):
    whole, parts = build(name).double(), build(name).double()
    optimizer = guided(parts)
    for _ in range(3):
        optimizer.probe(lambda: loss_of(parts, slice(0, 2)) / 2)
        optimizer.step(lambda: loss_of(parts, slice(2, 4)) / 2)
    torch.testing.assert_close(tiny.weights(parts), run(whole, guided(whole), 3), atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_learns_and_resumes_bit_for_bit(dtype):
    model, later = (build("llama").to(dtype) for _ in range(2))
    start, optimizer, resumed = loss_of(model).item(), guided(model), guided(later)
    later.load_state_dict(run(model, optimizer, 6))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal(run(later, resumed, 4), run(model, optimizer, 4))
    assert loss_of(model) < start - 0.3


def test_an_overflow_or_an_exception_leaves_no_trace():
    clean, model = build("llama"), build("llama")
    optimizer = guided(model)
    with pytest.warns(RuntimeWarning, match="gradient is not finite"):
        optimizer.step(lambda: (0 * loss_of(model)).sqrt())
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: loss_of(model) + 1 / 0)
    assert torch.is_grad_enabled() and not any(module._forward_hooks for module in model.modules())
    assert_equal(run(model, optimizer, 2), run(clean, guided(clean), 2))


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def test_depth_adds_no_saved_activations_no_backward_products_and_no_operations_to_the_update():
    def costs(layers):
        model, live, peak = tiny.model(num_hidden_layers=layers, hidden_size=64, intermediate_size=512), set(), [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                live.add(id(self))
                peak[0] = max(peak[0], len(live))

            def __del__(self):
                live.discard(id(self))

        run(model, optimizer := guided(model), 1)
        with FlopCounterMode(display=False) as forward, torch.no_grad():
            loss_of(model)
        with FlopCounterMode(display=False) as both:
            optimizer.probe(lambda: loss_of(model))
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            optimizer.probe(lambda: loss_of(model))
        with Operations() as operations:
            optimizer.step()
        assert both.get_total_flops() < 2.2 * forward.get_total_flops()
        return peak[0], operations.count

    assert costs(2) == costs(6)
