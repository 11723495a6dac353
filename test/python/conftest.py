"""The options of the tests, the marks that choose among them, and a fixture."""

import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python():
    """Runs code that changes its whole process, in one of its own."""

    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        subprocess.run(command, env=os.environ | environment, check=True, timeout=300)

    return run


def pytest_addoption(parser):
    def names(text):
        return text.split(",")

    add = parser.getgroup("goldshard").addoption
    add("--slow", action="store_true", help="run the slow tests too")
    add("--seed", type=int, default=0, help="of random inputs, and of a search's first case")
    add("--count", type=int, help="of the cases in a search, or of the samples of an op")
    add("--device", default="cpu", help="such as cuda; all ranks share it")
    add("--dtypes", type=names, help="for formulas and `watch`, such as f32,bf16,f16")
    add("--models", type=names, help="folders or Hub names, in place of the usual pretrained ones")
    add("--ops", type=names, help="those of PyTorch's ops whose samples are watched")
    add("--sample", type=float, default=1, help="as `watch` takes it")
    add("--tensor-cores", help="the folder of dot products that were measured on GPUs")


def pytest_configure(config):
    if config.option.device == "cpu":  # Triton reads this once, when it is imported.
        os.environ["TRITON_INTERPRET"] = "1"
    if not config.option.slow and not config.option.markexpr:
        config.option.markexpr = "not slow"


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    for mark in metafunc.definition.iter_markers("usual"):
        for name, values in mark.kwargs.items():
            metafunc.parametrize(name, getattr(option, f"{name}s") or values)
    for mark in metafunc.definition.iter_markers("search"):
        draw, quick, full = *mark.args, mark.kwargs["quick"], mark.kwargs["full"]
        if option.count is not None:
            quick = full = option.count
        cases = []
        for seed in range(option.seed, option.seed + full):
            case = draw(seed, option.device)
            marks = [pytest.mark.slow] if len(cases) >= quick else []
            cases.append(pytest.param(seed, case, id=f"{seed} {case}", marks=marks))
        metafunc.parametrize(("seed", "case"), cases)
