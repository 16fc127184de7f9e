import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from muon_dist.polar import Method, orthogonalize, orthogonalize_, prepare
from tests.polar.reference import (
    ARITHMETICS,
    DEVICES,
    JORDAN,
    apply_polynomials,
    error,
    randn,
    with_spectrum,
)

CPU = torch.device("cpu")
DEFAULT = Method.of(None, None, None, CPU)
SEPTIC = (35 / 16, -35 / 16, 21 / 16, -5 / 16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (2, 3, 5, 9), (33, 17), (200, 270), (270, 200)])
@pytest.mark.parametrize(
    ("options", "polynomials"),
    [
        ({"coefficients": JORDAN}, [JORDAN] * 5),
        ({"steps": 2}, [JORDAN] * 2),
        ({"coefficients": [1.5, -0.5], "steps": 12}, [(1.5, -0.5)] * 12),
        ({"coefficients": [list(JORDAN), SEPTIC, (2,)]}, [JORDAN, SEPTIC, (2,)]),
    ],
)
def test_given_polynomials_are_computed_exactly(device, shape, options, polynomials):
    x = randn(*shape, dtype=torch.float64)
    wanted = apply_polynomials(x, polynomials)
    for dtype, tolerance in (torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 2e-2):
        assert error(orthogonalize(x.to(device), dtype=dtype, **options), wanted) < tolerance


@pytest.mark.parametrize("steps", [1, 5, 8])
def test_ill_conditioned_input_keeps_float32_accuracy(steps):
    x = with_spectrum(torch.logspace(0, -3, 48), 48, 160).float()
    assert error(orthogonalize(x, steps=steps), apply_polynomials(x, [JORDAN] * steps)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_steps_are_stable_in_half_precision(dtype):
    x = with_spectrum(torch.logspace(0, -5, 32), 32, 96)
    values = torch.linalg.svdvals(orthogonalize(x, steps=40, dtype=dtype))
    assert values.min() > 0.6 and values.max() < 1.25


def test_bfloat16_defaults_to_jordans_quintic():
    assert Method.of(None, None, torch.bfloat16, CPU) == Method.of(JORDAN, 5, torch.bfloat16, CPU)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(6, 4), (2, 1, 4, 6), (0, 4), (4, 0), (0, 3, 3)])
def test_the_result_is_a_new_tensor_of_the_same_kind(dtype, shape):
    x = randn(*shape).to(dtype).mT.requires_grad_()
    before = x.detach().clone()
    out = orthogonalize(x)
    assert (out.shape, out.dtype, out.requires_grad) == (x.shape, dtype, False)
    assert torch.equal(x, before)
    assert torch.equal(out, orthogonalize(before.contiguous()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ARITHMETICS)
@pytest.mark.parametrize("steps", [None, 5])
def test_scale_has_no_effect_and_zero_stays_zero(device, dtype, steps):
    x = randn(10, 24).to(device)
    wanted = orthogonalize(x, dtype=dtype, steps=steps)
    for scaled in x * 1e-20, x * 1e20, x * 1e-35, x / x.abs().max() * 3.4e38, x.double() * 1e300:
        got = orthogonalize(scaled, dtype=dtype, steps=steps)
        assert error(got, wanted) < (1e-4 if dtype == torch.float32 else 0.1)
    assert not orthogonalize(x * 0, dtype=dtype, steps=steps).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ARITHMETICS)
@pytest.mark.parametrize("steps", [None, 3])
def test_batch_mates_have_no_effect(device, dtype, steps):
    method = Method.of(None, steps, dtype, torch.device(device))
    shapes = [(3, 13, 13), (2, 13, 40), (0, 13, 5), (5, 13, 7), (4, 30, 13), (5, 192, 200)]
    clean = [randn(*shape).to(device, method.wire) for shape in shapes]
    alone = [orthogonalize(x[1:], dtype=dtype, steps=steps) for x in clean]
    dirty = [x.clone() for x in clean]
    for x, poison in zip(
        dirty, [torch.nan, torch.inf, 0, 1e30, -torch.inf, torch.nan], strict=True
    ):
        x[:1, 0, 0] = poison
    orthogonalize_(clean, method)
    orthogonalize_(dirty, method)
    for x, y, wanted in zip(clean, dirty, alone, strict=True):
        assert torch.equal(x[1:], y[1:])
        assert not len(x) or error(x[1:], wanted) < (1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ARITHMETICS)
def test_a_prepared_call_repeats_its_bits_under_autocast(device, dtype):
    method = Method.of(None, None, dtype, torch.device(device))
    inputs = [randn(*shape).to(device, method.wire) for shape in [(3, 9, 20), (1, 256, 200)]]
    batches = [torch.empty_like(x) for x in inputs]
    run = prepare(batches, method)
    for autocast in False, True:
        torch._foreach_copy_(batches, inputs)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            run()
        for got, x in zip(batches, inputs, strict=True):
            assert torch.equal(got, orthogonalize(x, dtype=dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ARITHMETICS)
def test_reduced_precision_settings_do_no_harm(device, dtype):
    def allow(reduced):
        torch.set_float32_matmul_precision("medium" if reduced else "highest")
        if hasattr(torch.backends.cuda.matmul, "allow_fp16_accumulation"):
            torch.backends.cuda.matmul.allow_fp16_accumulation = reduced

    x = with_spectrum(torch.logspace(0, -2, 200), 200, 300).float().to(device)
    wanted = orthogonalize(x, dtype=dtype)
    allow(True)
    try:
        got = orthogonalize(x, dtype=dtype)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        allow(False)
    assert error(got, wanted) < (1e-3 if (device, dtype) == ("cpu", torch.float32) else 0.05)


@pytest.mark.gpu
def test_a_prepared_call_never_makes_the_host_wait():
    method = Method.of(None, None, None, torch.device("cuda"))
    batches = [randn(2, *shape).to("cuda", method.wire) for shape in [(512, 512), (1024, 512)]]
    run = prepare(batches, method)
    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(batch.isfinite().all() for batch in batches)


def test_it_runs_inside_a_compiled_function():
    x = randn(6, 10)
    compiled = torch.compile(lambda x: orthogonalize(2 * x) + 1, backend="eager")
    assert torch.equal(compiled(x), orthogonalize(2 * x) + 1)


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_hundreds_of_small_matrices_take_few_calls():
    shapes = [(180, 12, 12), (60, 12, 8), (30, 64, 12), (30, 12, 64)]
    run = prepare([randn(*shape) for shape in shapes], DEFAULT)
    with Calls() as calls:
        run()
    assert 0 < calls.count <= 80


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("shape", [(512, 512), (1200, 384)])
def test_the_stated_costs_match_a_run(shape, steps):
    method = Method.of(None, steps, None, CPU)
    run = prepare([randn(1, *shape)], method)
    with FlopCounterMode(display=False) as counter:
        run()
    assert 1 <= counter.get_total_flops() / method.flops(*shape) < 1.2  # four panels or more

    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    held = torch.tensor([change for _, change in changes]).cumsum(0)
    assert 0.5 < held.max() / method.scratch_bytes(*shape) <= 1
    assert held[-1] == 0


@pytest.mark.parametrize("aspect", [1, 1.01, 1.5, 3, 16 / 3, 100])
def test_the_default_needs_fewer_flops_than_gram_newton_schulz(aspect):
    n, m = 300, round(300 * aspect)
    assert DEFAULT.flops(n, m) == DEFAULT.flops(m, n) < 6 * n * n * m + 14 * n**3


def test_a_method_is_a_plain_value():
    method = Method.of([list(JORDAN)] * 2, None, None, torch.device("cuda"))
    same = Method.of(torch.tensor(JORDAN, dtype=torch.float64), 2, torch.float16, CPU)
    assert {method, same, pickle.loads(pickle.dumps(method))} == {method}
    assert repr(method) == repr(same)
    assert (method.wire, DEFAULT.wire) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(3), {}, r"shape \(3,\)"),
        (torch.ones(2, 2, dtype=torch.int64), {}, "int64"),
        (torch.ones(2, 2, dtype=torch.complex64), {}, "complex64"),
        (torch.eye(2).to_sparse(), {}, "sparse"),
        ([[1.0]], {}, "needs a tensor"),
        (torch.eye(2), {"steps": 0}, "positive integer"),
        (torch.eye(2), {"steps": 2.0}, "positive integer"),
        (torch.eye(2), {"dtype": "float16"}, "dtype must be"),
        (torch.eye(2), {"coefficients": ()}, "coefficients must be"),
        (torch.eye(2), {"coefficients": (1, torch.nan)}, "coefficients must be"),
        (torch.eye(2), {"coefficients": [JORDAN, 1.0]}, "coefficients must be"),
        (torch.eye(2), {"coefficients": "jordan"}, "coefficients must be"),
        (torch.eye(2), {"coefficients": [JORDAN] * 2, "steps": 3}, "2 .* for 3 steps"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        orthogonalize(x, **options)
