"""A slice that a launch makes, makes again after each preemption, and deletes."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from etils import epath

from experiments.launchers.gcloud import GcloudError, Slice, call
from experiments.launchers.launching import Say
from scaling.errors import UserError
from scaling.files import locate, write_atomically

NEVER_SERVED_AGAIN = ("SUSPENDED", "FAILED")  # such a request still holds the name


@dataclass(frozen=True)
class Rental:
    slice: Slice
    flags: Sequence[str]
    keep: bool
    out: str  # the study's folder
    say: Say

    def require_own(self) -> None:
        """Deleting a slice wipes its disks, so one that has the name by chance is left alone."""
        state = self.slice.state()
        if state and state not in NEVER_SERVED_AGAIN and not self.keep and not self._receipt.exists():
            raise UserError(
                f"{self.slice.name} exists, and no launch into {self.out} made it. Choose another name, "
                "or add --keep to use it and leave it in place."
            )

    def is_up(self) -> bool:
        """If it is not, it is asked for."""
        if (state := self.slice.state()) in NEVER_SERVED_AGAIN:
            self.say(f"The slice is {str(state).lower()}. Deleting its request.")
            call(self.slice.delete())
        if state in (*NEVER_SERVED_AGAIN, None):
            self.say(f"Asking for the slice {self.slice.name}.")
            write_atomically(self._receipt, "")
            call(self.slice.create(self.flags))
        return state == "ACTIVE"

    def end(self) -> None:
        if self.keep:
            return self.say_how_to_end()
        self.say(f"Deleting the slice {self.slice.name}.")
        try:
            call(self.slice.delete())
        except GcloudError:
            self.say_how_to_end()
            raise
        self._receipt.unlink(missing_ok=True)

    def say_how_to_end(self) -> None:
        self.say(f"The slice is billed until you delete it: {shlex.join(self.slice.delete())}")

    @property
    def _receipt(self) -> epath.Path:
        return locate(self.out) / "launches" / f"{self.slice.name} in {self.slice.zone}"
