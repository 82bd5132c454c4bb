"""Request hooks for OpenAI-style completion routes, free of any one server."""

from fixserve_patches.shared.checks.content import check_content
from fixserve_patches.shared.checks.output import check_output
from fixserve_patches.shared.checks.penalties import check_penalties
from fixserve_patches.shared.checks.sampling import check_sampling

REQUEST_CHECKS = (check_content, check_sampling, check_penalties, check_output)
