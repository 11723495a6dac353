"""The op table from Python: arrays in and out, errors, threads, fork and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
import time

import goldshard
import ml_dtypes
import numpy as np
import pytest
import torch

RANDOM = np.random.default_rng(0)


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, **options
    )


def test_numpy_is_enough():
    code = """
import sys
sys.modules.update(torch=None, ml_dtypes=None, jax=None, safetensors=None)
import goldshard, numpy
x = numpy.float32([[1e8, 1, -1e8, 1]])
print(goldshard.op("sum", {"x": x})["out"])
goldshard.op("sum", {"x": x}, out_dtype="bf16")
"""
    outcome = python(code)
    assert outcome.stdout == "[2.]\n"
    assert "unless ml_dtypes is installed" in outcome.stderr


def packed_field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        read_only,
        packed_field,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: x.astype(ml_dtypes.bfloat16),
        lambda x: torch.tensor(x.T.copy(), requires_grad=True).T,
        lambda x: torch.tensor(x).bfloat16().repeat(1, 3)[:, 5:10],
        lambda x: torch._neg_view(torch.tensor(-x)),
    ],
)
def test_any_layout_gives_the_same_values_in_its_own_kind(form):
    x = RANDOM.integers(-8, 8, (4, 5)).astype(np.float32)
    given = form(x)
    out = goldshard.op("sum", {"x": given})["out"]
    assert type(out) is type(given)
    assert out.dtype.itemsize == given.dtype.itemsize
    assert out.tolist() == x.sum(1).tolist()


def test_results_are_the_callers_own():
    x = torch.ones(3)
    out = goldshard.op("cast", {"x": x})["out"]
    out += 1
    assert x.tolist() == [1, 1, 1]
    assert goldshard.op("relu", {"x": torch.ones(0, 3)})["out"].shape == (0, 3)


def test_options_are_the_flags():
    a = torch.tensor([[256, 1, 0.25]]).bfloat16()
    for dtype in ("f32", torch.float32, np.float32):
        out = goldshard.op(
            "matmul",
            {"a": a, "b": torch.ones(3, 1).bfloat16(), "bias": None},
            out_dtype=dtype,
            ranks=2,
        )
        assert out["out"].item() == 257.25
    step = goldshard.op(
        "adamw", {"weight": torch.ones(1), "grad": torch.ones(1)}, betas=(0.5, 0.75)
    )
    assert (step["exp_avg"].item(), step["exp_avg_sq"].item()) == (0.5, 0.25)


def test_a_verdict_has_a_cause():
    q, k, v = torch.randn(3, 1, 2, 64, 16)
    inputs = {"q": q, "k": k, "v": v}
    mine = {"out": torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)}
    assert (
        goldshard.assert_correct("attention", inputs, mine, layout="bhtd").tensors["out"].resolution
        < 1e-4
    )
    verdict = goldshard.judge("attention", inputs, mine, layout="bhtd", window=8)
    assert (verdict.passed, bool(verdict), verdict.cause) == (False, False, "attention-mask")
    with pytest.raises(AssertionError, match="attention-mask"):
        goldshard.assert_correct("attention", inputs, mine, layout="bhtd", window=8)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "words"),
    [
        ("summ", {"x": torch.ones(2)}, {}, "there is no op"),
        ("sum", {"x": torch.ones(2), "y": torch.ones(2)}, {}, 'has no input "y"'),
        ("sum", {"x": np.ones(2)}, {}, "f64"),
        ("sum", {"x": np.ones(2, complex)}, {}, "x: complex128"),
        ("sum", {"x": torch.ones(2).to_sparse()}, {}, "x: a tensor must be dense"),
        ("sum", {"x": "text"}, {}, "x: str"),
        ("sum", {"x": torch.ones(2)}, {"eps": 1}, "does not take --eps"),
        ("sum", {"x": torch.ones(2)}, {"ranks": 1.5}, "whole number"),
    ],
)
def test_bad_input_is_a_value_error(op, inputs, options, words):
    with pytest.raises(goldshard.InputError, match=words) as caught:
        goldshard.op(op, inputs, **options)
    assert isinstance(caught.value, ValueError)


def long_call():
    x = np.ones((1, 16384, 8, 64), np.float32)
    goldshard.judge("attention", {"q": x, "k": x, "v": x}, {"out": x})


def test_ctrl_c_ends_a_long_call():
    """The signal comes from another thread, which runs only if the GIL is free."""
    caller = threading.get_ident()

    def interrupt():
        while sys._current_frames()[caller].f_code.co_name != "judge":
            time.sleep(0.01)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        long_call()
    assert caught.traceback[-1].name == "judge"
    assert goldshard.op("sum", {"x": torch.ones(1 << 20)})["out"] == 1 << 20


def test_the_child_of_a_fork_works_and_exits_while_another_thread_computes():
    code = """
import goldshard, numpy, os, sys, threading
work = lambda: goldshard.op("exp", {"x": numpy.zeros(1 << 18, "f4")})["out"].sum()
done = threading.Event()
other = threading.Thread(target=lambda: [work() for _ in iter(done.is_set, True)])
other.start()
for _ in range(20):
    work()
    if os.fork() == 0:
        sys.exit(int(work() != 1 << 18))
    print(os.wait()[1], end="", flush=True)
done.set()
"""
    assert python(code).stdout == "0" * 20


def test_the_program_comes_along():
    outcome = subprocess.run(
        [sys.executable, "-m", "goldshard", "--version"], capture_output=True, text=True
    )
    assert outcome.stdout == f"goldshard {goldshard.__version__}\n"
