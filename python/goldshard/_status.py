"""The three outcomes that every judge has."""

from typing import TYPE_CHECKING


class Outcome:
    """True only if it passed.

    `status` is "pass", "fail" or "inconclusive", which means that nothing was found wrong, but
    that something was not shown.
    """

    if TYPE_CHECKING:  # A subclass has it as a field or as a property.

        @property
        def status(self) -> str: ...

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.passed
