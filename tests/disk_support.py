"""What the tests of the disk cache's parts share."""

from fixserve_patches.shared.disk.saving import UnfinishedFile


def write_rows(shelf, tokens, state):
    file = UnfinishedFile(shelf, len(state))
    file.append(state)
    file.finish("rows", tokens, 0)
