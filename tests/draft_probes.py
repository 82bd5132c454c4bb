"""Runs inside a server, and has it draft whatever its policy would say."""


def draft_with_errors(prompt_length, reply):
    """Draft from the reply that is to come, with every ninth token wrong."""
    from fixserve_patches.shared.drafts.drafter import Drafter

    drafts = [token if place % 9 < 8 else abs(token - 1) for place, token in enumerate(reply)]

    def guess(drafter):
        place = drafter.length - prompt_length
        drafter._plain_seconds.append(1)
        drafted = drafts[place : place + 6] if place >= 0 else []
        return drafted if len(drafted) > 1 else []

    Drafter._worthwhile_guess = guess


def draft_after_any_match():
    from fixserve_patches.shared.drafts.policy import DraftPolicy

    DraftPolicy.rows_for = lambda policy, matched: 8
