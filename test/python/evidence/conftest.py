"""What the evidence shares: the program, the ranks, the rule for correct runs, and the summary."""

import json
import subprocess
from collections import Counter, defaultdict

import pytest
import torch
import transformers
from goldshard._program import PROGRAM
from trials import Ranks

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


@pytest.fixture(autouse=True)
def seeded_on_one_thread(pytestconfig):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(pytestconfig.option.seed)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.option.device


@pytest.fixture(scope="session")
def program():
    """Runs the packaged program, which must exit with 0, and returns its JSON."""

    def run(*words):
        command = [PROGRAM, *map(str, words), "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + done.stdout
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture
def row(record_property):
    """Adds a row to the table that has these headings."""
    return lambda cells: record_property("row", cells)


@pytest.fixture
def correct(record_property):
    """Counts verdicts on correct runs, which are given by name, and holds them to the rule.

    A correct run never fails. With mild inputs and a whole dump, it passes.
    """

    def hold(what, whole, parts=None, harsh=False):
        wrong = []
        for name, verdict in (whole | (parts or {})).items():
            is_whole = name in whole
            kind = [what, "harsh" if harsh else "mild", "whole" if is_whole else "partial"]
            record_property("outcome", [*kind, verdict.status])
            if verdict.status == "fail" or (verdict.status != "pass" and is_whole and not harsh):
                wrong.append(f"{name}: {verdict.status}\n{verdict}")
        if wrong:
            pytest.fail("\n\n".join(wrong), pytrace=False)

    return hold


def pytest_terminal_summary(terminalreporter, config):
    """Prints Markdown. With --quiet, that is only the count of verdicts on correct runs."""
    tables, outcomes, plans = defaultdict(list), defaultdict(Counter), defaultdict(list)
    reports = [
        x for kind in ("passed", "failed", "skipped") for x in terminalreporter.getreports(kind)
    ]
    for report in sorted(reports, key=lambda each: each.start):
        for key, value in report.user_properties:
            if key == "outcome":
                outcomes[tuple(value[:-1])][value[-1]] += 1
            elif key == "plan":
                plans[value[0]].append(value[1:])
            elif key == "row" and config.get_verbosity() >= 0:
                tables[tuple(value)].append(value.values())
    statuses = ("pass", "fail", "inconclusive")
    for kind, counts in sorted(outcomes.items()):
        headings = ("Correct runs", "Inputs", "Dump", *statuses)
        tables[headings].append([*kind, *(counts[status] for status in statuses)])
    for outcome, cases in sorted(plans.items()):
        names, kinds = zip(*cases, strict=True)
        cells = [outcome, kinds.count("tp"), kinds.count("ep"), len(set(names))]
        tables["Plans", "Tensor-parallel", "Expert-parallel", "Model types"].append(cells)
    for headings, rows in tables.items():
        terminalreporter.line("")
        for cells in [headings, ["---"] * len(headings), *rows]:
            terminalreporter.line(f"| {' | '.join(map(str, cells))} |")
