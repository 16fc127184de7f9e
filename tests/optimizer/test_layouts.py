import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.flop_counter import FlopCounterMode

from muon_dist import Muon
from muon_dist.selftest import engines
from muon_dist.selftest.probe import SHAPES, Probe, Weight, gradient, initial
from tests.optimizer.common import (
    CPU,
    OPTIONS,
    assert_right_everywhere,
    maker,
    reference,
    trained,
)
from tests.optimizer.layouts import LAYOUTS, start
from tests.ranks import run_ranks
from tests.reference import Reference, assert_identical

CASES = [
    (layout, ranks)
    for layout in LAYOUTS
    for ranks in (2, 3, 4)
    if (layout, ranks) not in [("fsdp1-hybrid", 2), ("fsdp2-tp", 2), ("fsdp2-tp", 3)]
]


def products(job):
    """The FLOPs of one step's matrix products."""
    job.loss(0).backward()
    inplace = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * a[2] * b[2]}
    with FlopCounterMode(display=False, custom_mapping=inplace) as counter:
        job.optimizer.step()
    return counter.get_total_flops()


@pytest.mark.parametrize(("layout", "ranks"), CASES)
def test_every_layout_gives_the_reference_update(layout, ranks):
    def rank():
        plain, clipped = start(layout), start(layout, bucket_bytes=1, max_grad_norm=1.0)
        return trained(plain), trained(clipped), clipped.optimizer.grad_norm, products(plain)

    plain, clipped, norms, flops = zip(*run_ranks(ranks, rank), strict=True)
    assert_right_everywhere(plain)
    assert_right_everywhere(clipped, expected := reference(max_grad_norm=1.0))
    assert expected.norm > 2
    assert [norm.item() for norm in norms] == pytest.approx([expected.norm] * ranks, rel=1e-6)
    assert sum(flops) == products(engines.single(Probe(), maker(), CPU)) > 0
    assert min(flops) > 0


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("count", [3, 8])
def test_equal_matrices_are_dealt_in_turn(layout, count):
    shapes = {f"w{i}": ((8, 8), {"use_muon": True}) for i in range(count)}

    def rank():
        job = start(layout, Probe(shapes))
        return trained(job), job.optimizer.summary()

    weights, summaries = zip(*run_ranks(4, rank), strict=True)
    assert_right_everywhere(weights, reference(shapes=shapes))
    rows = [line.split("  ") for line in summaries[0].splitlines() if line.startswith("blocks")]
    owners = [[cell.strip() for cell in row if cell][5] for row in rows]
    assert owners == [str(i % 4) for i in range(count)]


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_the_default_method_gives_one_answer_too(dtype):
    options = {"ns_coefficients": None, "ns_dtype": dtype}
    alone = trained(engines.single(Probe(), maker(**options), CPU))
    for weights in run_ranks(3, lambda: [trained(start(e, **options)) for e in ("ddp", "fsdp2")])[
        0
    ]:
        torch.testing.assert_close(weights, alone, rtol=0, atol=2e-4 if dtype else 2e-6)


def mlp():
    torch.manual_seed(0)
    layers = nn.LayerNorm(16), nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16), nn.Linear(16, 6)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("data_ranks", [1, 2])
def test_real_tensor_parallel_layers_with_partial_gradients(data_ranks):
    inputs = torch.randn(3, 4, 6, 16, dtype=torch.float64, generator=torch.manual_seed(1))
    options = {**OPTIONS, "ns_dtype": torch.float64, "max_grad_norm": 0.01}

    def rank():
        mesh = init_device_mesh("cpu", (data_ranks, 2), mesh_dim_names=("dp", "tp"))
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(),
        }
        model = parallelize_module(mlp(), mesh["tp"], plan)
        if data_ranks > 1:
            fully_shard(model, mesh=mesh["dp"])
        optimizer = Muon(model.parameters(), use_muon="by_shape", **options)
        for batch in inputs:
            dp, tp = mesh.get_coordinate()
            model(batch.chunk(data_ranks)[dp].chunk(2, dim=1)[tp]).square().mean().backward()
            placements = model[0].weight.grad.placements
            optimizer.step()
            assert model[0].weight.grad.placements == placements
            assert placements[-1].is_partial() or data_ranks > 1
            optimizer.zero_grad()
        whole = lambda p: p.full_tensor() if hasattr(p, "full_tensor") else p  # noqa: E731
        return {name: whole(p).detach() for name, p in model.named_parameters()}

    by_rank = run_ranks(2 * data_ranks, rank)

    def alone():
        model = mlp()
        named = dict(model.named_parameters())
        expected = Reference(
            named, {n: {"use_muon": p.ndim == 2} for n, p in named.items()}, **options
        )
        for batch in inputs:
            model.load_state_dict({name: torch.from_numpy(w) for name, w in expected.w.items()})
            grads = torch.autograd.grad(model(batch).square().mean(), list(named.values()))
            expected.step(dict(zip(named, grads, strict=True)))
        return expected

    assert_right_everywhere(by_rank, alone())


def step_by_hand(names, place=lambda name, tensor: tensor, **options):
    params = {name: nn.Parameter(place(name, initial(name, SHAPES[name][0]))) for name in names}
    groups = [{"params": [p], **SHAPES[name][1]} for name, p in params.items()]
    optimizer = Muon(groups, **OPTIONS, **options)
    for step in range(3):
        for name, p in params.items():
            p.grad = place(name, gradient(name, SHAPES[name][0], step))
        optimizer.step()
    return params


@pytest.mark.parametrize("bucket_bytes", [None, 1])
def test_weights_and_gradients_stored_with_their_dimensions_reversed(bucket_bytes):
    def place(_, tensor):
        order = list(reversed(range(tensor.ndim)))
        return tensor.permute(order).contiguous().permute(order)

    params = step_by_hand(SHAPES, place, bucket_bytes=bucket_bytes)
    assert not params["in_out"].is_contiguous()
    reference().assert_matches(params)


def test_pipeline_stages_use_their_own_groups_and_one_may_hold_no_matrix():
    stages = [["square", "qkv", "table"], ["bias", "gain"]]

    def rank():
        group, _ = dist.new_subgroups(2)
        return step_by_hand(stages[dist.get_rank() // 2], process_group=group)

    for index, weights in enumerate(run_ranks(4, rank)):
        reference(shapes={name: SHAPES[name] for name in stages[index // 2]}).assert_matches(
            weights
        )


def test_experts_and_sub_meshes_beside_whole_tensors():
    def rank():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
        layouts = {
            "experts": (mesh["ep"], [Shard(0)]),
            "in_out": (mesh, [Shard(1), Shard(0)]),
            "conv": (mesh, [Shard(3), Shard(1)]),
            "qkv": (mesh, [Shard(0), Shard(0)]),
            "table": (mesh, [Replicate(), Shard(1)]),
            "tall": (mesh["dp"], [Shard(1)]),
        }

        def place(name, tensor):
            return distribute_tensor(tensor, *layouts[name]) if name in layouts else tensor

        params = step_by_hand(SHAPES, place, max_grad_norm=1.0, bucket_bytes=20_000)
        return {n: (p.full_tensor() if n in layouts else p).detach() for n, p in params.items()}

    assert_right_everywhere(run_ranks(4, rank), reference(max_grad_norm=1.0))


def test_an_optimizer_built_before_fsdp1_wraps_the_model():
    def rank():
        probe = Probe()
        probe.extra = Weight("extra", (5, 4))  # in the root's own flat parameter
        optimizer = Muon(
            [*probe.groups(), {"params": [probe.extra.weight]}], model=probe, **OPTIONS
        )
        return trained(engines.fsdp1(probe, lambda *_: optimizer, CPU))

    assert_right_everywhere(run_ranks(3, rank))


def test_a_local_optimizer_never_communicates():
    def rank():
        return step_by_hand(SHAPES, process_group="local") if dist.get_rank() == 1 else None

    reference().assert_matches(run_ranks(2, rank)[1])


def test_a_rerun_gives_the_same_bits_under_autocast_too():
    def rank():
        first = trained(start("fsdp2", ns_coefficients=None))
        with torch.autocast("cpu", torch.bfloat16):
            return first, trained(start("fsdp2", ns_coefficients=None))

    assert_identical(*run_ranks(2, rank)[0])
