"""A reference's run in f64, and the verdict on tensors that should equal its results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import ties, verdicts
from goldshard.torch.attention import AttentionInSteps
from goldshard.torch.calls import UnsupportedError, has_floats
from goldshard.torch.grants import Terms
from goldshard.torch.inquiry import Inquiry
from goldshard.torch.modes import Unseen
from goldshard.torch.plans import Planning
from goldshard.torch.runs import Function, Run, Tensors, local
from goldshard.torch.tape import RANDOM, Result, Step
from goldshard.torch.ties import Steer

Fault = tuple[str, str, str]


class Reference:
    """It runs forward at once, on copies of the inputs."""

    def __init__(
        self,
        function: Function,
        inputs: Mapping[str, Any],
        keywords: Mapping[str, Any],
        steer: Steer | None = None,
    ) -> None:
        self.call = function, inputs, keywords
        self.seed = torch.get_rng_state()
        self.run, self.mode = Run(*self.call), Planning(steer)
        self.gradients: tuple[list[str], Tensors] | None = None
        self.gpus = list({x.device for x in self.run.inputs.values() if x.device.type == "cuda"})
        with torch.random.fork_rng(self.gpus):  # The kernel starts from the same random state.
            with AttentionInSteps(), self.mode.entered():
                self.run.forward()
            self.drawn = self.random_state()
        self.written = self.run.written(self.mode.written)
        self.results = self._results(self.run.outputs | self.written)
        if not self.results:
            raise InputError("the reference returns no tensor, and writes to none")

    def random_state(self) -> torch.Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)])

    def _results(self, tensors: Tensors) -> dict[str, Result]:
        return {name: self.mode.result(local(x)) for name, x in tensors.items()}

    def backward(self, parameters: Iterable[str], upstream: Tensors) -> None:
        self.gradients = list(parameters), upstream
        own = self.run.parameters()
        leaves = self.run.leaves() | {name: own[name] for name in self.gradients[0]}
        copies = {name: x.to(self.run.outputs[name], copy=True) for name, x in upstream.items()}
        with self.mode.entered():
            found = self.run.backward(leaves, copies)
        self.results |= self._results(found)
        self.run.gradients = {}  # Only their truths are needed.

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Meanwhile, any state that it has written is as it was before."""
        inputs = {local(x).untyped_storage() for x in self.run.inputs.values()}
        state = {x: x.clone() for x in self.mode.before if x not in inputs}
        state = {x: now for x, now in state.items() if x.nbytes() == self.mode.before[x].nbytes()}
        for storage in state:
            storage.copy_(self.mode.before[storage])
        try:
            yield
        finally:
            for storage, now in state.items():
                storage.copy_(now)

    def again(self, steer: Steer) -> "Reference":
        with self.rewound(), torch.random.fork_rng([]):
            torch.set_rng_state(self.seed)
            other = Reference(*self.call, steer)
            if self.gradients:
                other.backward(*self.gradients)
        return other

    def surroundings(self) -> list[tuple[str, torch.Tensor]]:
        """What it read and did not write, such as a module's weights."""
        names = {local(x).untyped_storage(): name for name, x in self.run.parameters().items()}
        given = {local(x).untyped_storage() for x in self.run.inputs.values()}
        return [
            (
                names.get(storage, "a shared tensor"),
                torch.empty(0, dtype=dtype, device=storage.device).set_(storage),
            )
            for storage, dtype in list(self.mode.read.items())
            if storage not in self.mode.written and storage not in given
        ]

    def _their_choices(self, theirs: Tensors, terms: Terms) -> dict[int, torch.Tensor]:
        """By decision, the places that the kernel gives, if it only breaks ties otherwise."""
        choices = {}
        for name, ours in self.run.outputs.items():
            number = (
                None if has_floats(ours) else self.mode.chosen.get(local(ours).untyped_storage())
            )
            if (
                number is None
                or name not in theirs
                or torch.equal(theirs[name].cpu().long(), ours.cpu().long())
            ):
                continue
            step = self.mode.decisions[number]
            true = step.compute({**step.call.args, **step.decided})[-1]
            if not torch.equal(ours.cpu().long().flatten(), true.flatten()):
                continue  # It is only a part of them.
            reach = Inquiry(self.mode.tape, {}, {}, terms).reaches()[number]["self"]
            places = theirs[name].cpu().long().reshape(true.shape)
            if ties.chooses_alike(step.call, step.decided["self"], places, true, reach):
                choices[number] = places
        return choices

    def verdict(
        self, theirs: Tensors, terms: Terms, faults: Sequence[Fault] = (), gaps: Sequence[str] = ()
    ) -> Verdict:
        """On those of its results that `theirs` has."""
        theirs = {name: local(x).detach() for name, x in theirs.items()}
        self.mode.shadows.values.clear()
        with Unseen():
            choices = self._their_choices(theirs, terms)

        def follow(number: int, step: Step, args: dict[str, Any], results: list[Any]) -> list[Any]:
            return (
                ties.with_places(step, args, results, choices[number])
                if number in choices
                else results
            )

        reference = self.again(follow) if choices else self
        # An empty result beside others, such as an idle expert's, has nothing to show.
        are_empty = not any(x.numel() for x in self.run.outputs.values())
        results = {
            name: x
            for name, x in reference.results.items()
            if name in theirs and (are_empty or x.truth.numel())
        }
        tape = reference.mode.tape
        with Unseen():
            inquiry = Inquiry(tape, results, theirs, terms)
            inquiry.settle(list(results))
            reaches = inquiry.reaches() if inquiry.failing() and reference.mode.decisions else []
        if reaches:
            flips = [ties.Flips(reaches, sign, choices, follow) for sign in (1, -1)]
            others = [self.again(each).results for each in flips]
            with Unseen():
                inquiry.set_ties_aside(flips, others)
        draws = [op for op, why in tape.lost.items() if why == RANDOM]
        if draws and inquiry.failing() and not torch.equal(self.random_state(), self.drawn):
            raise UnsupportedError(
                draws[0], "the kernel draws other random numbers; pass them as an input"
            )
        unequal = [
            (f"the exact value of {name}", "unknown", verdicts.UNEQUAL)
            for name, x in (reference.run.outputs | reference.written).items()
            if name in theirs and verdicts.differ_unseen(theirs[name], local(x))
        ]
        with Unseen():
            return inquiry.verdict([*faults, *unequal], gaps).noting(inquiry.notes())
