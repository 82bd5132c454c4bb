"""What the tests of the disk cache's parts share."""

from fixserve_patches.shared.disk.saving import UnfinishedFile


def write_rows(cache_files, tokens, state):
    file = UnfinishedFile(cache_files, len(state))
    file.append(state)
    file.finish("rows", tokens, 0)
