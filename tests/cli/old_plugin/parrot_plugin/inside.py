"""What the case runs in the server's Python, which has no pluggy while it is unpatched."""


def greet():
    import parrot

    return parrot.greeting()


def end_with(ending):
    import parrot

    parrot.MODEL.ending = ending
