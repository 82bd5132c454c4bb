"""The proof: real upstream environments, cases, the matrix and benchmarks.

Case modules are imported inside the upstream's own Python too, so everything that this
module imports needs only the standard library.
"""

from fixserve_compat.case import Case, Check, Evidence, Upstream
from fixserve_compat.harness.lab import CallError, Lab
from fixserve_compat.harness.live import LiveServer, Reply

__all__ = ["CallError", "Case", "Check", "Evidence", "Lab", "LiveServer", "Reply", "Upstream"]
