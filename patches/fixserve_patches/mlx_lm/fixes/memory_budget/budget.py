"""Shares out the loaded model's memory between the running requests and the stored caches."""

from dataclasses import dataclass

from fixserve_patches.mlx_lm.adapter.server import Job
from fixserve_patches.mlx_lm.adapter.upstream import DEFAULT_PREFILL_STEP
from fixserve_patches.mlx_lm.fixes.memory_budget.caches import Caches
from fixserve_patches.shared.memory.admission import Admission, Ticket
from fixserve_patches.shared.memory.footprint import Bounds
from fixserve_patches.shared.memory.unwritten import free_unwritten


@dataclass(frozen=True)
class Budget:
    """The memory budget of a job's model. It keeps no state of its own."""

    job: Job
    admission: Admission

    @property
    def caches(self) -> Caches:
        return Caches(self.job)

    @property
    def usual_step(self) -> int:
        """The prefill step that the server would take by itself."""
        return getattr(self.job.provider.cli_args, "prefill_step_size", DEFAULT_PREFILL_STEP)

    def ticket(self) -> Ticket:
        """Return the job's ticket. A request that came from no client gets one that never runs."""
        exchange = self.job.submission.exchange
        return self.admission.ticket_of(exchange) if exchange else Ticket()

    def step_size(self, usual: int) -> int:
        """Return the largest prefill step, up to `usual`, that has room."""
        return self.admission.step_size(usual, newest=self.caches.newest_nbytes)

    def room_for_caches(self) -> Bounds:
        """Return the memory that the running requests leave."""
        return self.admission.room_for_caches(self.step_size(self.usual_step))

    def make_room(self, room: Bounds | None = None) -> None:
        """Shrink the caches to `room`, or else to what the running requests leave."""
        if room is None:
            room = self.room_for_caches()
        caches = self.caches
        caches.shrink_to(room, self.admission.coming_copies())
        held = caches.nbytes
        prompts = [each.packed_prompt for each in self.admission.running if each.packed_prompt]
        free_unwritten(max(room.budget - held, 0), caches.tokens, prompts)
        self.admission.report(held)

    def end_request(self, tokens: bytes) -> bool:
        """End the claim of the request whose prompt and reply these are. Return whether one had."""
        for ticket in self.admission.running:
            if ticket.packed_prompt and tokens.startswith(ticket.packed_prompt):
                self.admission.leave(ticket)
                return True
        return False


def budget_of(job: Job | None) -> Budget | None:
    """Return the budget of a job's model, or None if there is no job or no budget."""
    if job is None:
        return None
    admission = job.model_state.admission
    return Budget(job, admission) if admission else None
