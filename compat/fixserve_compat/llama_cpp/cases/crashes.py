"""Cases in which the process dies."""

from fixserve_compat import Case, Evidence, Lab
from fixserve_compat.llama_cpp.serving import serve
from fixserve_compat.workloads.killing import PYTHON_KILLS, killed_under_load, python_load


def killed_while_serving(lab: Lab) -> Evidence:
    """SIGKILL comes at random moments, while clients stream and wait for whole replies."""
    with serve(lab, gateway=True) as server:
        yield from killed_under_load(server, python_load(server), PYTHON_KILLS, resumes=False)


CASES = [Case("llama-cpp.supervision", killed_while_serving, injected=True)]
