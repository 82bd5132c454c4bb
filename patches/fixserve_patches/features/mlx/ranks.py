"""What a launcher tells a process of its place among several."""

from collections.abc import Mapping


def is_an_mpi_rank(variables: Mapping[str, str]) -> bool:
    """`mlx.launch --backend mpi` sets no MLX_RANK, and MPI cannot take a restarted rank back."""
    return any(variables.get(name, "1") != "1" for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
