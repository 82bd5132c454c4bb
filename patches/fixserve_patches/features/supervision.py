"""The fix that every server gets: the gateway restarts it when it dies, hangs or falls sick."""

from fixserve import Fix


def supervision(
    server: str, *, streams: str = "A stream that has begun ends with an error."
) -> Fix:
    return Fix(
        id=f"{server}.supervision",
        symptom="A crash, a hang or a GPU's error ends the server for everybody.",
        remedy=(
            "The gateway restarts the server, holds new requests and retries those that have "
            f"sent nothing. {streams} A request that kills it twice alone is refused for a time."
        ),
        layers=("fixserve.gateway.supervision:Supervision",),
    )
