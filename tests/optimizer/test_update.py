"""The update rule and the optimizer's manners, in one process."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from muon_dist import Muon, orthogonalize, param_groups
from muon_dist.selftest import engines
from muon_dist.selftest.probe import Probe
from tests.optimizer.common import CPU, OPTIONS, maker, reference, snapshot, trained
from tests.reference import JORDAN, Reference, assert_identical


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "options",
    [
        *({"adjust_lr_fn": name} for name in ("match_rms_adamw", "original", "spectral", "none")),
        {"nesterov": False},
        {"momentum": 0.0, "betas": (0.0, 0.5), "eps": 0.1},
        {"ns_coefficients": (1.5, -0.5), "ns_steps": 8, "weight_decay": 0.7},
        {"bucket_bytes": 300},
    ],
)
def test_options_follow_the_reference(options):
    reference(**options).assert_matches(trained(engines.single(Probe(), maker(**options), CPU)))


def test_float64_weights_keep_float64_accuracy():
    job = engines.single(Probe().double(), maker(ns_dtype=torch.float64), CPU)
    reference().assert_matches(trained(job), 1e-10)


def side_by_side(ours, theirs, shapes, steps=10):
    start = [torch.randn(shape) for shape in shapes]
    mine, other = ([nn.Parameter(w.clone()) for w in start] for _ in range(2))
    optimizers = ours(mine), theirs(other)
    for _ in range(steps):
        for p, q in zip(mine, other, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        for optimizer in optimizers:
            optimizer.step()
    return max((p - q).norm() / (q - w).norm() for p, q, w in zip(mine, other, start, strict=True))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch.optim.Muon came in 2.9")
def test_follows_torchs_muon_to_bfloat16_rounding():
    error = side_by_side(
        lambda p: Muon(p, 0.02, ns_coefficients=JORDAN, adjust_lr_fn="original"),
        lambda p: torch.optim.Muon(p, 0.02),
        [(64, 64), (96, 32), (32, 96)],
    )
    assert error < 0.02


def test_follows_torchs_adamw():
    error = side_by_side(
        lambda p: Muon(p, 0.02, use_muon=False),
        lambda p: torch.optim.AdamW(p, 0.02, (0.9, 0.95), weight_decay=0.1),
        [(64, 64), (7,), (), (2, 3, 4)],
    )
    assert error < 1e-5


def test_the_textbook_quadratic():
    curvature, goal = torch.tensor([[0.1, 10], [10, 0.1]]), torch.tensor([[2.0, 0], [0, -1]])
    theta = nn.Parameter(torch.tensor([[-5.0, 1], [1, 2]]))

    def loss():
        return (curvature * (theta - goal) ** 2).sum() / 2

    def descend(optimizer):
        for _ in range(80):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return loss().item()

    assert descend(torch.optim.SGD([theta], 0.1)) == pytest.approx(0.5808, abs=1e-4)
    assert descend(Muon([theta], 0.2, 0.1, ns_coefficients=JORDAN, adjust_lr_fn="none")) < 0.01


def test_the_default_update_is_the_public_orthogonalization():
    weight = nn.Parameter(torch.zeros(24, 40))
    weight.grad = torch.randn_like(weight)
    Muon([weight], 1.0, adjust_lr_fn="none").step()
    torch.testing.assert_close(-weight.detach(), orthogonalize(weight.grad), rtol=0, atol=1e-4)


@pytest.mark.parametrize("bucket_bytes", [None, 1])
def test_each_kind_of_convolution_is_one_matrix(bucket_bytes):
    model = nn.ModuleDict(
        {
            "first": nn.Conv2d(4, 6, 3, bias=False),
            "same_shape": nn.Conv2d(4, 6, 3, bias=False),
            "depthwise": nn.Conv2d(6, 6, 3, groups=6, bias=False),
            "volume": nn.Conv3d(2, 5, 2, bias=False),
            "transposed": nn.ConvTranspose2d(3, 7, 2, bias=False),
            "last": nn.Conv2d(4, 6, 3, bias=False).to(memory_format=torch.channels_last),
            "fused": nn.Conv2d(4, 6, 2, bias=False).to(memory_format=torch.channels_last),
            "adamw": nn.Conv2d(4, 6, 2, bias=False).to(memory_format=torch.channels_last),
        }
    )
    named = dict(model.named_parameters())
    keys = {n: {"use_muon": "adamw" not in n, "split": 3 if "fused" in n else 1} for n in named}
    expected = Reference(named, keys, **OPTIONS)
    groups = [{"params": [p], **keys[name]} for name, p in named.items()]
    optimizer = Muon(groups, bucket_bytes=bucket_bytes, **OPTIONS)
    for _ in range(3):
        for p in named.values():
            p.grad = torch.randn_like(p)
        optimizer.step()
        expected.step({name: p.grad for name, p in named.items()})
    expected.assert_matches(named)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.odd = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.head.weight = self.table.weight

    def forward(self, tokens=None, checkpointed=False):
        x = self.table(torch.arange(9) if tokens is None else tokens)
        for block in self.odd:
            x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return nn.functional.cross_entropy(self.head(x), torch.arange(9).flip(0)[: len(x)])


def train(model, optimizer, steps=2, **arguments):
    for _ in range(steps):
        optimizer.zero_grad()
        model(**arguments).backward()
        optimizer.step()
    return [p.detach().clone() for p in model.parameters()]


def test_a_tied_head_gets_one_adamw_update_and_oddly_named_blocks_get_muon():
    model = Tied()
    named = dict(model.named_parameters())
    muon, plain = {"use_muon": True}, {"use_muon": False, "weight_decay": 0}
    keys = {name: muon if name.endswith("0.weight") else plain for name in named}
    expected = Reference(named, keys, **OPTIONS)
    train(model, Muon(model, **OPTIONS), steps=1)
    expected.step({name: p.grad for name, p in named.items()})
    expected.assert_matches(named)


@pytest.mark.parametrize(
    "build",
    [
        lambda m: Muon(param_groups(m), 0.1),
        lambda m: Muon(param_groups(m), torch.tensor(0.1), model=m),
        lambda m: Muon(torch.compile(m, backend="eager"), 0.1),
        lambda m: Muon(
            [
                {"params": [block[0].weight for block in m.odd]},
                {"params": [m.head.weight, *(b[0].bias for b in m.odd)], "weight_decay": 0.0},
            ],
            0.1,
            model=m,
        ),
    ],
)
def test_other_ways_to_say_the_same(build):
    model = Tied()
    other = copy.deepcopy(model)
    expected = train(model, Muon(model, 0.1))
    torch.testing.assert_close(train(other, build(other), checkpointed=True), expected)


def test_a_closure_is_called_with_gradients_enabled():
    model = Tied()
    other = copy.deepcopy(model)

    def closure():
        loss = model()
        loss.backward()
        return loss

    assert Muon(model).step(closure) == other()
    assert_identical(train(other, Muon(other), steps=1), [p.detach() for p in model.parameters()])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(duplicate):
    model = Tied()
    optimizer = Muon(model, max_grad_norm=0.1)
    train(model, optimizer)
    copied = duplicate((model, optimizer))
    assert_identical(train(model, optimizer), train(*copied))


def test_groups_can_be_added_and_weights_can_move():
    model = Tied()
    optimizer = Muon(model, 0.1)
    train(model, optimizer)
    extra = nn.Parameter(torch.zeros(4, 4))
    with pytest.raises(ValueError, match="not in the model"):
        optimizer.add_param_group({"params": [extra]})
    optimizer.add_param_group({"params": [extra], "use_muon": True, "adjust_lr_fn": "none"})
    extra.grad = torch.eye(4)
    optimizer.step()
    torch.testing.assert_close(extra.detach(), -0.1 * orthogonalize(torch.eye(4)))

    copied = copy.deepcopy((model, optimizer))
    for p in model.parameters():
        p.data = p.data.clone()
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})
    assert_identical(train(model, optimizer), train(*copied))
    assert_identical(snapshot(optimizer), snapshot(copied[1]))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
        lambda o: lr_scheduler.OneCycleLR(o, [0.02, 0.002], total_steps=6),
    ],
)
def test_schedulers_move_every_group(schedule):
    named = {"matrix": nn.Parameter(torch.zeros(5, 7)), "bias": nn.Parameter(torch.zeros(7))}
    keys = {"matrix": {"use_muon": True}, "bias": {"use_muon": False, "lr": 0.002}}
    optimizer = Muon([{"params": [p], **keys[name]} for name, p in named.items()], **OPTIONS)
    expected, scheduler = Reference(named, keys, **OPTIONS), schedule(optimizer)
    for _ in range(5):
        for (name, p), group in zip(named.items(), optimizer.param_groups, strict=True):
            p.grad = torch.randn_like(p)
            expected.options[name].update(lr=group["lr"], betas=group["betas"])
        optimizer.step()
        expected.step({name: p.grad for name, p in named.items()})
        scheduler.step()
        fast, slow = scheduler.get_last_lr()
        assert fast == pytest.approx(10 * slow)
    expected.assert_matches(named)


@pytest.mark.parametrize("trainable", [("0.weight",), ("bias",), ()])
def test_only_matrices_or_none_are_trainable(trainable):
    model = Tied()
    before = [p.detach().clone() for p in model.parameters()]
    for name, p in model.named_parameters():
        p.requires_grad_(name.endswith(trainable))
    optimizer = Muon(model)
    if trainable:
        model().backward()
    optimizer.step()
    for p, old in zip(model.parameters(), before, strict=True):
        assert torch.equal(p, old) != p.requires_grad == bool(optimizer.state[p])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_a_steps_calls_do_not_grow_with_the_parameters():
    counts = []
    for blocks in (21, 42):
        shapes = [(36, 12), (12, 12), (64, 12)] * blocks
        weights = [nn.Parameter(torch.randn(shape)) for shape in shapes]
        optimizer = Muon(
            [{"params": weights[::3], "split": 3}, {"params": weights[1::3] + weights[2::3]}]
        )
        for step in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            for group in optimizer.param_groups:
                group["lr"] = 1 / (1 + step)
            with Calls() as calls:
                optimizer.step()
        counts.append(calls.count)
    assert counts[0] == counts[1] <= 200


def test_the_constructor_takes_meta_tensors_and_allocates_nothing():
    with torch.device("meta"):
        model = Tied()
    with Calls() as calls:
        optimizer = Muon(model)
    assert calls.count == 0
    assert "odd.1.0.weight" in optimizer.summary()


MATRIX, VECTOR = nn.Parameter(torch.zeros(6, 4)), nn.Parameter(torch.zeros(6))


@pytest.mark.parametrize(
    ("params", "options", "cause"),
    [
        ([MATRIX, VECTOR], {}, r"Muon\(model"),
        ([("bias", VECTOR)], {"use_muon": True}, "bias has the shape"),
        ([{"params": [MATRIX], "split": 4}], {}, "does not divide the 6 outputs"),
        ([{"params": [MATRIX], "split": [2, 3]}], {}, "does not divide the 6 outputs"),
        ([{"params": [MATRIX], "stacked": True}], {}, "needs 3 dimensions"),
        ([{"params": [MATRIX]}, {"params": [MATRIX]}], {}, "more than one"),
        ([VECTOR], {"model": nn.Linear(2, 2)}, "flat copy"),
        ([torch.zeros(100_000)], {"use_muon": "by_shape"}, "flat copy"),
        ([MATRIX], {"lr": -1}, "lr must be"),
        ([MATRIX], {"momentum": 1}, "momentum must be"),
        ([MATRIX], {"betas": (0.9, 1)}, "betas must be"),
        ([MATRIX], {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ([MATRIX], {"use_muon": "yes"}, "by_shape"),
        ([MATRIX], {"max_grad_norm": 0}, "max_grad_norm must be"),
        ([MATRIX], {"process_group": "world"}, "process_group must be"),
    ],
)
def test_bad_arguments_name_their_cause(params, options, cause):
    with pytest.raises(ValueError, match=cause):
        Muon(params, **options)


def test_importing_needs_torch_alone():
    heavy = "deepspeed", "triton", "transformers", "scipy", "einops", "muon_dist.dit"
    code = f"import sys, muon_dist; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
