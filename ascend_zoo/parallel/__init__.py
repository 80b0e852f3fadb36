"""The rank mesh and its collectives."""

from ascend_zoo.parallel.mesh import Group, Mesh

__all__ = ["Group", "Mesh"]
