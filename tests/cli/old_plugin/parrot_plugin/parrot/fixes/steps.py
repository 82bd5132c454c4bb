"""A reply that starts with "steps" is dull.

Changes it before, around and after the call.
"""

from itertools import count

from fixserve import ModuleFix, Namespace, Scoped, attached, temporarily

FIX = ModuleFix(__name__)
MODEL = Namespace("parrot:Model")
_NUMBER = Scoped()


@FIX.wrap(MODEL, "generate")
def _around(proceed, model, /, text):
    if not text.startswith("steps"):
        return proceed()
    number = next(attached(model, "replies", lambda: count(1)))
    with _NUMBER.set(number), temporarily(model, "ending", "!"):
        return proceed(separator="-")


@FIX.at(MODEL.stage("words_of", "text"))
def _after(result, model, /, text):
    return [*result, str(_NUMBER.get())] if _NUMBER.get() else None


def _before(model, /, word):
    return {"word": "before"} if word == "steps" else None


FIX.wraps.append(MODEL.wrap("step", _before))
